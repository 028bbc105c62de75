"""From the bytes of a request to a validated body, whatever its Content-Type says."""

import codecs
import re
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from denoised.errors import InvalidRequest, LimitExceeded
from denoised.settings import Settings
from denoised.settings.flags import flag

Body = TypeVar("Body", bound=BaseModel)

# An escaped backslash and a whole pair are matched only so that they are passed over.
_SURROGATE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_LISTS = {
    "messages": "max_messages",
    "input": "max_messages",
    "tools": "max_tools",
    "stop": "max_stops",
    "prompt": "max_prompts",
}


class RequestModel(BaseModel):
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
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        whole = _SURROGATE.sub(lambda match: "\ufffd" if match[1] else match[0], text)
        return from_json(whole, allow_inf_nan=False)


def within(settings: Settings, option: str, amount: int, param: str | None = None) -> None:
    if amount > (limit := getattr(settings, option)):
        raise LimitExceeded(
            f"{param or 'the body'}: {amount} is above the limit of {limit} ({flag(option)})",
            param=param,
            numbers={"amount": amount, "limit": limit},
        )


class JsonBudget:
    """Counts the values of JSON before it is parsed: as objects they take thirty times the room."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._values = 0

    def take(self, raw: bytes) -> None:
        structure = _STRING.sub(b"", raw)
        brackets = np.frombuffer(structure.translate(None, _NOT_BRACKETS), np.uint8)
        self._values += structure.count(b",") + len(brackets) // 2
        within(self._settings, "max_json_values", self._values)
        opening = (brackets == ord("[")) | (brackets == ord("{"))
        depth = np.where(opening, 1, -1).cumsum().max(initial=0)
        within(self._settings, "max_json_depth", int(depth))


def parse_body(raw: bytes, shape: type[Body], settings: Settings) -> Body:
    json_budget = JsonBudget(settings)
    json_budget.take(raw)
    try:
        data = read_json(raw.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"the body is not UTF-8, at byte {error.start}") from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequest("the body must be a JSON object")
    for key in _LISTS.keys() & shape.model_fields.keys():
        if isinstance(items := data.get(key), list) and not (key == "prompt" and is_tokens(items)):
            within(settings, _LISTS[key], len(items), key)
    return validated(shape, data, json_budget=json_budget)


def validated(
    shape: type[Body], data: Any, *place: str | int, json_budget: JsonBudget | None = None
) -> Body:
    try:
        return shape.model_validate(data, context=json_budget)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False)[0], place) from None


def is_tokens(items: list[Any]) -> bool:
    return bool(items) and all(type(item) is int for item in items)


def _refusal(problem: ErrorDetails, place: tuple[str | int, ...]) -> InvalidRequest:
    parts = (*place, *problem["loc"])
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)[1:]
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        reason = "Input should be an object"
    return InvalidRequest(f"{param}: {reason}", param=param)
