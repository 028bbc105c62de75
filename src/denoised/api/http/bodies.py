"""From the bytes of a request to a validated body, whatever its Content-Type says."""

import codecs
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from denoised.api.http.json_text import read_json, size_of
from denoised.api.http.misspellings import warn_of_misspellings
from denoised.api.images import ImageCollector
from denoised.api.known_fields import FIELDS, Verdict, declared_names
from denoised.chat.images import GivenImage
from denoised.errors import InvalidRequest, LimitExceeded
from denoised.settings import Settings
from denoised.settings.flags import flag

Body = TypeVar("Body", bound="RequestModel")
Item = TypeVar("Item")
# Every list in a body is one of these. A plain one would gather an error for each of its items.
Items = Annotated[list[Item], Field(fail_fast=True)]

# What a value takes, and what an array or object adds once it is parsed, validated and copied.
_VALUE_BYTES = 64
_CONTAINER_BYTES = 800
# The option that limits the length of a list, by the list's field.
_LIST_LIMITS = {
    "messages": "max_messages",
    "input": "max_messages",
    "tools": "max_tools",
    "stop": "max_stops",
    "stop_sequences": "max_stops",
    "prompt": "max_prompts",
    "questions": "max_questions",
}


class RequestModel(BaseModel):
    """Null is the same as absent, and unknown fields are ignored."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)
    # What becomes of the known fields that a body does not declare.
    verdicts: ClassVar[Mapping[str, Verdict]] = FIELDS

    @classmethod
    def flattened(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Lifts the fields that a dialect nests, so that the same limits and verdicts apply."""
        return data

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class ImageBody(RequestModel):
    """A whole body that may have images. They are taken out of it only if the model sees."""

    _images: Sequence[GivenImage] = ()

    @classmethod
    def take_images(cls, data: dict[str, Any], collector: ImageCollector) -> None:
        """Replaces the images in the body's JSON by their marks."""
        for name in cls.model_fields.keys() & {"messages", "input"}:
            collector.take_from_messages(data.get(name), name)


def named(*names: str) -> Any:
    """Declares an optional field under other names. The first that has a value wins."""
    return Field(None, validation_alias=AliasChoices(*names))


def within(settings: Settings, option: str, amount: int, param: str | None = None) -> None:
    """Refuses an amount above the limit that an option sets."""
    limit = getattr(settings, option)
    if amount > limit:
        raise LimitExceeded(
            f"{param or 'the body'}: {amount} is above the limit of {limit} ({flag(option)})",
            param=param,
            numbers={"amount": amount, "limit": limit},
        )


class JsonBudget:
    """Counts the values of JSON before it is parsed: as objects they take thirty times the room."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.memory = 0  # about what all this JSON takes, as bytes and as objects
        self._values = 0

    def take(self, raw: bytes) -> None:
        """Counts the JSON, and also checks its depth."""
        within(self.settings, "max_json_depth", self.count(raw))

    def count(self, raw: bytes) -> int:
        """Counts the JSON against the limit on values, and returns its depth."""
        size = size_of(raw)
        self._values += size.values
        within(self.settings, "max_json_values", self._values)
        objects = size.values * _VALUE_BYTES + size.containers * _CONTAINER_BYTES
        self.memory += len(raw) * (1 + size.width) + objects
        return size.depth


def parse_body(
    raw: bytes,
    body_type: type[Body],
    json_budget: JsonBudget,
    collector: ImageCollector | None = None,
) -> Body:
    """Parses and validates a body, which the budget must have counted already."""
    try:
        data = read_json(raw.removeprefix(codecs.BOM_UTF8))
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"the body is not UTF-8, at byte {error.start}") from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequest("the body must be a JSON object")
    data = body_type.flattened(data)
    if collector and issubclass(body_type, ImageBody):
        collector.owner += f"/{data.get('cache_salt')!s:.1024}"
        body_type.take_images(data, collector)
    for key in _LIST_LIMITS.keys() & body_type.model_fields.keys():
        items = data.get(key)
        if not isinstance(items, list | dict):
            continue
        is_one_prompt = key == "prompt" and has_tokens(items)
        if not is_one_prompt:
            within(json_budget.settings, _LIST_LIMITS[key], len(items), key)
    warn_of_misspellings(data, body_type, body_type.verdicts)
    for key in declared_names(body_type) & data.keys():
        if _has_infinity(data[key]):
            raise InvalidRequest(f"{key}: a number in it is too large to be finite", param=key)
    body = validated(body_type, data, json_budget=json_budget)
    if collector and isinstance(body, ImageBody):
        body._images = collector.images
    return body


def _has_infinity(value: Any) -> bool:
    """JSON has no infinity, but 1e999 is parsed as one."""
    values = [value]
    while values:
        value = values.pop()
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
        elif isinstance(value, float) and math.isinf(value):
            return True
    return False


def validated(
    body_type: type[Body], data: Any, *place: str | int, json_budget: JsonBudget | None = None
) -> Body:
    """Validates a part of a body. `place` is the path to that part, by which an error names it."""
    try:
        return body_type.model_validate(data, context=json_budget)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False)[0], place) from None


def has_tokens(items: Collection[Any]) -> bool:
    """A list with token ids is one prompt, and not a list of prompts."""
    return any(type(item) is int for item in items)


def _refusal(problem: ErrorDetails, place: tuple[str | int, ...]) -> InvalidRequest:
    parts = (*place, *problem["loc"])
    steps = [f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts]
    param = "".join(steps).removeprefix(".")
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        reason = "Input should be an object"
    return InvalidRequest(f"{param}: {reason}", param=param)
