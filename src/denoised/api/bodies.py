"""From the bytes of a request to a validated body, whatever its Content-Type says."""

import codecs
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from denoised.errors import InvalidRequest

Body = TypeVar("Body", bound=BaseModel)

# An escaped backslash and a whole pair are matched only so that they are passed over.
_SURROGATE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


class Wire(BaseModel):
    """Null is the same as absent, and unknown fields are ignored."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


def read_json(text: str) -> Any:
    """Half of a surrogate pair, which JavaScript leaves when it cuts a string, becomes U+FFFD."""
    whole = _SURROGATE.sub(lambda match: "\ufffd" if match[1] else match[0], text)
    return from_json(whole, allow_inf_nan=False)


def parse_body(raw: bytes, shape: type[Body]) -> Body:
    try:
        data = read_json(raw.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"the body is not UTF-8, at byte {error.start}") from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequest("the body must be a JSON object")
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False)[0]) from None


def _refusal(problem: ErrorDetails) -> InvalidRequest:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    param = path.removeprefix(".")
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        reason = "Input should be an object"
    return InvalidRequest(f"{param}: {reason}", param=param)
