"""The fields that constrain an answer."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from denoised.api.http.bodies import Items, JsonBudget, RequestModel, named
from denoised.api.http.json_text import read_json
from denoised.errors import InvalidRequest
from denoised.grammar.constraints import Constraint

_ANY_OBJECT = {"type": "object"}


def _as_schema(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    raw = value.encode()
    if isinstance(info.context, JsonBudget):
        info.context.count(raw)
    try:
        return read_json(raw)
    except ValueError:
        raise ValueError("Input should be a JSON Schema") from None


Schema = Annotated[dict[str, Any], BeforeValidator(_as_schema)]
Choices = Annotated[Items[str], Field(min_length=1)]


class JsonSchema(RequestModel):
    definition: Schema | None = named("schema")
    strict: bool = False


class Format(JsonSchema):
    """Chat nests the schema in `json_schema`; responses and llama.cpp do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_constraints(self, param: str) -> list[Constraint]:
        given = self.json_schema or self
        if self.type == "text":
            return []
        if given.definition is None and self.type == "json_schema":
            raise InvalidRequest(f"{param}: the type json_schema needs a `schema`", param=param)
        schema = _ANY_OBJECT if given.definition is None else given.definition
        return [Constraint(kind="json", value=schema, param=param, strict=given.strict)]


class ConstraintFields(RequestModel):
    regex: str | None = named("regex", "guided_regex")
    """The whole answer matches this."""
    choice: Choices | None = named("choice", "guided_choice")
    """The answer is one of these."""
    grammar: str | None = named("grammar", "guided_grammar")
    """The answer follows this grammar, in GBNF or Lark."""
    json_schema: Schema | None = named("json_schema", "guided_json")
    """The answer is JSON that is valid under this."""

    def as_constraints(self, prefix: str = "") -> list[Constraint]:
        given: list[tuple[Any, str, Any]] = [
            ("regex", "regex", self.regex),
            ("choice", "choice", self.choice),
            ("grammar", "grammar", self.grammar),
            ("json", "json" if prefix else "json_schema", self.json_schema),
        ]
        return [
            Constraint(kind=kind, value=value, param=prefix + name)
            for kind, name, value in given
            if value is not None
        ]


class StructuredOutputs(ConstraintFields):
    json_schema: Schema | None = named("json")
    json_object: bool = False


class Constrained(ConstraintFields):
    structured_outputs: StructuredOutputs | None = None
    """The same, as vLLM nests them."""

    @model_validator(mode="before")
    @classmethod
    def _empty_is_absent(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Clients of llama.cpp send `"grammar": ""` with every request."""
        return {name: value for name, value in data.items() if not _is_left_empty(name, value)}

    def format_constraints(self) -> list[Constraint]:
        """Returns the constraints of the dialect's own field, such as `response_format`."""
        return []

    def answer_constraint(self) -> Constraint | None:
        given = self.format_constraints() + self.as_constraints()
        if nested := self.structured_outputs:
            given += nested.as_constraints("structured_outputs.")
            if nested.json_object:
                given.append(Constraint(kind="json", value=_ANY_OBJECT, param="structured_outputs"))
        if len(given) > 1:
            first, second = given[:2]
            message = f"{second.param}: it cannot be used together with {first.param}"
            raise InvalidRequest(message, param=second.param)
        return given[0] if given else None


_CONSTRAINT_NAMES = {*Constrained.model_fields, "json"}


def _is_left_empty(name: str, value: Any) -> bool:
    if name.removeprefix("guided_") not in _CONSTRAINT_NAMES:
        return False
    if name.endswith("choice") and value == []:
        return False  # no answer could be one of these, so it is refused as a mistake
    return value in (False, "", [])
