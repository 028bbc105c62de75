"""Parses the text of one tool call. Malformed text gives None."""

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
_SCALAR = re.compile(rf"{_JSON_STRING}|[\w.+-]+", re.DOTALL)
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_SPACE = re.compile(r"\s*")
# A number that Python cannot hold passes through `json` as a string that starts with this.
_AS_WRITTEN = f"#{secrets.token_hex()}"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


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
        call = _JSON.decode(text)
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _JSON.decode(arguments)
        return _call(call["name"], arguments)
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None


def inside_json_string(text: str, quote: str) -> bool:
    return re.sub(r"\\.", "", text, flags=re.DOTALL).count(quote) % 2 == 1


def inside_gemma_string(text: str, quote: str) -> bool:
    return text.count(quote) % 2 == 1


def read_gemma_call(text: str, quote: str) -> ToolCall | None:
    """Parses Gemma's form, with bare keys and no escapes: call:f{city:<|"|>Oslo<|"|>,days:2}"""
    match = re.fullmatch(rf"\s*call:({_NAME})\s*(\{{.*\}})\s*", text, re.DOTALL)
    if not match:
        return None
    reader = _GemmaValues(match[2], quote)
    try:
        arguments = reader.value()
        return _call(match[1], arguments) if reader.at == len(match[2]) else None
    except (ValueError, RecursionError):
        return None


def _call(name: Any, arguments: Any) -> ToolCall | None:
    if not (isinstance(name, str) and re.fullmatch(_NAME, name) and isinstance(arguments, dict)):
        return None
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    written = re.sub(f'"{_AS_WRITTEN}([^"]+)"', r"\1", written)
    return ToolCall(name, re.sub("[\ud800-\udfff]", "\ufffd", written))


class _GemmaValues:
    def __init__(self, text: str, quote: str) -> None:
        self._text = text
        self._quote = quote
        self.at = 0

    def value(self) -> Any:
        if self._takes("{"):
            return dict(self._items(self._pair, "}"))
        if self._takes("["):
            return self._items(self.value, "]")
        if self._takes(self._quote):
            start, end = self.at, self._text.index(self._quote, self.at)
            self.at = end + len(self._quote)
            return self._text[start:end]
        word = self._match(_SCALAR)
        return None if word == "None" else _JSON.decode(word)

    def _pair(self) -> tuple[str, Any]:
        self._match(_SPACE)
        quoted = self._text.startswith((self._quote, '"'), self.at)
        key = self.value() if quoted else self._match(_BARE_KEY).strip()
        if not self._takes(":") or self._quote in key:
            raise ValueError("a key needs a colon")
        return key, self.value()

    def _items(self, item: Callable[[], Any], close: str) -> list[Any]:
        items: list[Any] = []
        while not self._takes(close):
            if items and not self._takes(","):
                raise ValueError("items need commas")
            items.append(item())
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
