"""Parses the text of one tool call. A slip with one reading is mended; other faults give None."""

import json
import math
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

NAME_CHARACTER = r"[\w.:/-]"
_NAME = f"{NAME_CHARACTER}+"
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
_STRING = re.compile(rf"""{_JSON_STRING}|'(?:[^'\\]++|\\.)*+'""", re.DOTALL)
_WORD = re.compile(r"[\w.+-]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_GEMMA_START = re.compile(rf"\s*call:({_NAME})\s*(?=\{{)")
ARGUMENTS_BEGIN = "<|tool_call_argument_begin|>"
_FUNCTION = re.compile(r"<function=([^>]*)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_SPACE = re.compile(r"\s*")
# A number that Python cannot hold passes through `json` as a string that starts with this.
_AS_WRITTEN = f"#{secrets.token_hex()}"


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
        return _call(call["name"], arguments)
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None


def inside_json_string(text: str, quote: str) -> bool:
    return re.sub(r"\\.", "", text, flags=re.DOTALL).count(quote) % 2 == 1


def inside_tagged_string(text: str, quote: str) -> bool:
    if text.lstrip().startswith("{"):
        return inside_json_string(text, quote)
    return text.rfind("<parameter=") > text.rfind("</parameter>")


def inside_gemma_string(text: str, quote: str) -> bool:
    start = _GEMMA_START.match(text)
    try:
        _Values(text[start.end() :] if start else "", quote).value()
    except (ValueError, RecursionError) as error:
        return isinstance(error, _OpenString)
    return False


def read_gemma_call(text: str, quote: str) -> ToolCall | None:
    """Parses Gemma's form, with bare keys and no escapes: call:f{city:<|"|>Oslo<|"|>,days:2}"""
    if not (start := _GEMMA_START.match(text)):
        return None
    try:
        return _call(start[1], _Values(text[start.end() :], quote).whole())
    except (ValueError, RecursionError):
        return None


def read_sectioned_call(text: str, quote: str) -> ToolCall | None:
    """Parses LLaDA2.2's form: functions.f:0<|tool_call_argument_begin|>{"city": "Oslo"}"""
    label, _, arguments = text.partition(ARGUMENTS_BEGIN)
    name = re.sub(r"^functions\.|:\d+$", "", label.strip())
    try:
        return _call(name, _read_json(arguments))
    except (ValueError, RecursionError):
        return None


def read_tagged_call(text: str, is_text: Callable[[str, str], bool]) -> ToolCall | None:
    """Parses Nemotron's form: <function=f><parameter=city>Oslo</parameter></function>

    Its strings have no quotes. `is_text` takes a function and a parameter, and says if it is one.
    """
    if not (found := _FUNCTION.fullmatch(text.strip())) or _PARAMETER.sub("", found[2]).strip():
        return None
    arguments = dict(_PARAMETER.findall(found[2]))
    for key, value in arguments.items():
        with suppress(ValueError, RecursionError):
            if not is_text(found[1], key):
                (arguments[key],) = _read_json(f"[{value}]")
    try:
        return _call(found[1], arguments)
    except ValueError:  # a NaN
        return None


def _read_json(text: str) -> Any:
    with suppress(ValueError):
        return _JSON.decode(text)
    return _Values(text, None).whole()


def _call(name: Any, arguments: Any) -> ToolCall | None:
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

    def whole(self) -> Any:
        value = self.value()
        if self._text[self.at :].strip():
            raise ValueError("text follows the value")
        return value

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
            if self._takes(",") or self._takes("}") or self._takes("]"):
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

    def _pair(self) -> tuple[str, Any]:
        self._match(_SPACE)
        quoted = self._text.startswith((self._quote or '"', '"', "'"), self.at)
        key = self.value() if quoted else self._match(_BARE_KEY).strip()
        if not self._takes(":") or (self._quote and self._quote in key):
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
