"""Reads the values in a tool call: JSON, Python's spelling of it, and Gemma's."""

import json
import math
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from denoised.chat.schemas import json_type

_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
_STRING = re.compile(rf"""{_JSON_STRING}|'(?:[^'\\]++|\\.)*+'""", re.DOTALL)
_WORD = re.compile(r"[\w.+-]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_KEYWORD = re.compile(r"[^:=,{}\[\]()]+")  # the name of an argument in round brackets
_STRUCTURE = re.compile(r"[{}\[\]]|,\s*[^\s:,]+:|[:,]\s*$")  # brackets, or what may be a key
_SPACE = re.compile(r"\s*")
# A number that Python cannot hold passes through `json` as a string that starts with this.
_AS_WRITTEN = f"#{secrets.token_hex()}"


def _float(text: str) -> float | str:
    number = float(text)
    return number if math.isfinite(number) else _AS_WRITTEN + text


def _integer(text: str) -> int | str:
    with suppress(ValueError):  # it has over 4,300 digits
        return int(text)
    return _AS_WRITTEN + text


_JSON = json.JSONDecoder(strict=False, parse_float=_float, parse_int=_integer)


def read_json(text: str) -> Any:
    """Parses JSON or Python's spelling of it. `write_json` gives every number back as it was."""
    with suppress(ValueError):
        return _JSON.decode(text)
    reader = ValueReader(text, quote=None)
    value = reader.value()
    reader.expect_end()
    return value


def write_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return re.sub(f'"{_AS_WRITTEN}([^"]+)"', r"\1", text)


def read_plain_json(text: str) -> Any:
    """Parses JSON. A number that Python cannot hold becomes a string of its digits."""
    return json.loads(json.dumps(_JSON.decode(text)).replace(_AS_WRITTEN, ""))


def read_typed_value(text: str) -> tuple[Any, str]:
    """Does what `read_json` does, and also returns the value's type in JSON Schema."""
    (value,) = read_json(f"[{text}]")
    json.dumps(value, allow_nan=False)  # raises for NaN, which is no value of JSON
    if isinstance(value, str) and value.startswith(_AS_WRITTEN):
        digits = value.removeprefix(_AS_WRITTEN).lstrip("-")
        return value, "integer" if digits.isdigit() else "number"
    return value, json_type(value)


class OpenString(ValueError):
    """The text ends inside a string."""


class ValueReader:
    """A lenient parser. With a `quote`, it also reads Gemma's strings, which have no escapes."""

    def __init__(self, text: str, quote: str | None) -> None:
        self._text = text
        self._quote = quote
        self._at = 0

    def expect_end(self) -> None:
        if self._text[self._at :].strip():
            raise ValueError("text follows the value")

    def arguments(self) -> Any:
        """Reads {a:1}, and the slips (a:1), (a=1) and ({a:1})."""
        if not self._takes("("):
            return self.value()
        if not self._sees("{"):
            return dict(self._items(partial(self._pair, _KEYWORD, ":="), ")"))
        (arguments,) = self._items(self.value, ")")
        return arguments

    def value(self) -> Any:
        if self._takes("{"):
            return dict(self._items(self._pair, "}"))
        if self._takes("["):
            return self._items(self.value, "]")
        if self._quote and self._takes(self._quote):
            return self._up_to(self._quote)
        if self._sees('"', "'"):
            return self._escaped_string()
        start = self._at
        with suppress(ValueError):
            word = self._match(_WORD)
            if self._sees(",", "}", "]", ")"):
                return _JSON.decode(_PYTHON_WORDS.get(word, word))
        self._at = start
        return self._unopened_string()

    def _up_to(self, quote: str) -> str:
        end = self._text.find(quote, self._at)
        if end < 0:
            raise OpenString
        text = self._text[self._at : end]
        self._at = end + len(quote)
        return text

    def _escaped_string(self) -> Any:
        if not _STRING.match(self._text, self._at):
            raise OpenString
        as_json = {"\\'": "'", '"': '\\"'}
        inner = self._match(_STRING)[1:-1]
        inner = re.sub(r'(?s)\\.|"', lambda found: as_json.get(found[0], found[0]), inner)
        return _JSON.decode(f'"{inner}"')

    def _unopened_string(self) -> str:
        """Reads a string that has only its closing quote, unless it holds what may be a key."""
        if not self._quote or self._text.find(self._quote, self._at) < 0:
            raise ValueError("a value is missing")
        text = self._up_to(self._quote)
        if _STRUCTURE.search(text):
            raise ValueError("a value is missing")
        return text

    def _pair(self, bare: re.Pattern[str] = _BARE_KEY, separators: str = ":") -> tuple[str, Any]:
        is_quoted = self._sees(self._quote or '"', '"', "'")
        key = self.value() if is_quoted else self._match(bare).strip()
        has_separator = any(map(self._takes, separators))
        if not has_separator or (self._quote and self._quote in key):
            raise ValueError("a key needs a colon")
        return key, self.value()

    def _items(self, read_item: Callable[[], Any], close: str) -> list[Any]:
        items: list[Any] = []
        while not self._takes(close):
            items.append(read_item())
            if not self._takes(",") and not self._sees(close):
                raise ValueError("items need commas")
        return items

    def _sees(self, *literals: str) -> bool:
        """Skips white space, and tells whether one of the literals comes next."""
        self._match(_SPACE)
        return self._text.startswith(literals, self._at)

    def _takes(self, literal: str) -> bool:
        """Skips white space, and then the literal if that comes next."""
        self._match(_SPACE)
        if not self._text.startswith(literal, self._at):
            return False
        self._at += len(literal)
        return True

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        if not match:
            raise ValueError("a value is missing")
        self._at = match.end()
        return match[0]
