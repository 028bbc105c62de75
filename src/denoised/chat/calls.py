"""Parses the text of one tool call. A slip with one reading is mended; other faults give None."""

import json
import math
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

NAME_CHARACTER = r"[\w.:/-]"
_NAME = f"{NAME_CHARACTER}+"
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
_STRING = re.compile(rf"""{_JSON_STRING}|'(?:[^'\\]++|\\.)*+'""", re.DOTALL)
_WORD = re.compile(r"[\w.+-]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_GEMMA_START = re.compile(rf"\s*call:({_NAME})\s*(?=[{{(])")
ARGUMENTS_BEGIN = "<|tool_call_argument_begin|>"
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_KEYWORD = re.compile(r"[^:=,{}\[\]()]+")  # the name of an argument in round brackets
_SPACE = re.compile(r"\s*")
# A number that Python cannot hold passes through `json` as a string that starts with this.
_AS_WRITTEN = f"#{secrets.token_hex()}"
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object

    def parsed_arguments(self) -> Any:
        """A number that Python cannot hold becomes a string."""
        return json.loads(json.dumps(_JSON.decode(self.arguments)).replace(_AS_WRITTEN, ""))


def _float(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else _AS_WRITTEN + text


def _integer(text: str) -> int | str:
    with suppress(ValueError):  # it has over 4,300 digits
        return int(text)
    return _AS_WRITTEN + text


_JSON = json.JSONDecoder(strict=False, parse_float=_float, parse_int=_integer)


def read_json_call(text: str, quote: str) -> ToolCall | None:
    """Parses Qwen's form: {"name": "f", "arguments": {"city": "Oslo"}}"""
    try:
        call = _read_json(text)
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _read_json(arguments)
        return tool_call(call["name"], arguments)
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None


def inside_json_string(text: str, quote: str) -> bool:
    return re.sub(r"\\.", "", text, flags=re.DOTALL).count(quote) % 2 == 1


def inside_gemma_string(text: str, quote: str) -> bool:
    start = _GEMMA_START.match(text)
    try:
        _Values(text[start.end() :] if start else "", quote).arguments()
    except (ValueError, RecursionError) as error:
        return isinstance(error, _OpenString)
    return False


def read_gemma_call(text: str, quote: str) -> ToolCall | None:
    """Parses Gemma's form, with bare keys and no escapes: call:f{city:<|"|>Oslo<|"|>,days:2}"""
    if not (start := _GEMMA_START.match(text)):
        return None
    try:
        values = _Values(text[start.end() :], quote)
        return tool_call(start[1], values.last(values.arguments()))
    except (ValueError, RecursionError):
        return None


def read_sectioned_call(text: str, quote: str) -> ToolCall | None:
    """Parses LLaDA2.2's form: functions.f:0<|tool_call_argument_begin|>{"city": "Oslo"}"""
    label, _, arguments = text.partition(ARGUMENTS_BEGIN)
    name = re.sub(r"^functions\.|:\d+$", "", label.strip())
    try:
        return tool_call(name, _read_json(arguments))
    except (ValueError, RecursionError):
        return None


def read_value(text: str) -> tuple[Any, str]:
    """Parses JSON or Python's spelling of it. Returns the value and its type in JSON Schema."""
    (value,) = _read_json(f"[{text}]")
    json.dumps(value, allow_nan=False)  # NaN is no value of JSON
    if isinstance(value, str) and value.startswith(_AS_WRITTEN):
        digits = value.removeprefix(_AS_WRITTEN).lstrip("-")
        return value, "integer" if digits.isdigit() else "number"
    return value, json_type(value)


def json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


def _read_json(text: str) -> Any:
    with suppress(ValueError):
        return _JSON.decode(text)
    values = _Values(text, None)
    return values.last(values.value())


def tool_call(name: Any, arguments: Any) -> ToolCall | None:
    if not (isinstance(name, str) and re.fullmatch(_NAME, name) and isinstance(arguments, dict)):
        return None
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    written = re.sub(f'"{_AS_WRITTEN}([^"]+)"', r"\1", written)
    return ToolCall(name, re.sub("[\ud800-\udfff]", "\ufffd", written))


class _OpenString(ValueError):
    pass


class _Values:
    """Reads JSON, Python's spelling of it, and Gemma's, whose strings stand between `quote`s."""

    def __init__(self, text: str, quote: str | None) -> None:
        self._text = text
        self._quote = quote
        self.at = 0

    def last(self, value: Any) -> Any:
        """Returns the value that was just read, if it ends the text."""
        if self._text[self.at :].strip():
            raise ValueError("text follows the value")
        return value

    def arguments(self) -> Any:
        """Reads {a:1}, and the slips (a:1), (a=1) and ({a:1})."""
        if not self._takes("("):
            return self.value()
        self._match(_SPACE)
        if not self._text.startswith("{", self.at):
            return dict(self._items(partial(self._pair, _KEYWORD, ":="), ")"))
        (arguments,) = self._items(self.value, ")")
        return arguments

    def value(self) -> Any:
        if self._takes("{"):
            return dict(self._items(self._pair, "}"))
        if self._takes("["):
            return self._items(self.value, "]")
        if self._quote and self._takes(self._quote):
            if (end := self._text.find(self._quote, self.at)) < 0:
                raise _OpenString
            start, self.at = self.at, end + len(self._quote)
            return self._text[start:end]
        if self._text.startswith(('"', "'"), self.at):
            return self._escaped_string()
        start = self.at
        with suppress(ValueError):
            word = self._match(_WORD)
            if any(map(self._takes, ",}])")):
                self.at -= 1
                return _JSON.decode(_PYTHON_WORDS.get(word, word))
        self.at = start
        return self._unopened_string()

    def _escaped_string(self) -> Any:
        if not _STRING.match(self._text, self.at):
            raise _OpenString
        as_json = {"\\'": "'", '"': '\\"'}
        inner = self._match(_STRING)[1:-1]
        inner = re.sub(r'(?s)\\.|"', lambda found: as_json.get(found[0], found[0]), inner)
        return _JSON.decode(f'"{inner}"')

    def _unopened_string(self) -> str:
        """Reads a string that has only its closing quote, unless it holds what may be a key."""
        end = self._text.find(self._quote, self.at) if self._quote else -1
        text = self._text[self.at : end]
        if not self._quote or end < 0 or re.search(r"[{}\[\]]|,\s*[^\s:,]+:|[:,]\s*$", text):
            raise ValueError("a value is missing")
        self.at = end + len(self._quote)
        return text

    def _pair(self, bare: re.Pattern[str] = _BARE_KEY, signs: str = ":") -> tuple[str, Any]:
        self._match(_SPACE)
        quoted = self._text.startswith((self._quote or '"', '"', "'"), self.at)
        key = self.value() if quoted else self._match(bare).strip()
        if not any(map(self._takes, signs)) or (self._quote and self._quote in key):
            raise ValueError("a key needs a colon")
        return key, self.value()

    def _items(self, item: Callable[[], Any], close: str) -> list[Any]:
        items: list[Any] = []
        while not self._takes(close):
            items.append(item())
            if not self._takes(",") and not self._text.startswith(close, self.at):
                raise ValueError("items need commas")
        return items

    def _takes(self, literal: str) -> bool:
        self._match(_SPACE)
        found = self._text.startswith(literal, self.at)
        self.at += len(literal) * found
        return found

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self.at)
        if not match:
            raise ValueError("a value is missing")
        self.at = match.end()
        return match[0]
