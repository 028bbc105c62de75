"""Sizes and parses JSON. A call into C holds the GIL, so all but the parser work in stretches."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic_core import from_json

from denoised.chat.effort import CHUNK_LENGTH

_PAIR = rb"\\u[dD][89abAB]..\\u[dD][c-fC-F].."
# Up to 128 KiB, and never ending inside an escape or a surrogate pair.
_STRETCH = re.compile(rb"(?:[^\\]{1,128}|%b|\\u[0-9a-fA-F]{4}|\\.?){1,1024}" % _PAIR, re.DOTALL)
# An escaped backslash and a whole pair are matched only so that they are passed over.
_SURROGATE = re.compile(rb"\\\\|%b|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})" % _PAIR)
_REPLACEMENT = "\ufffd".encode()
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ASTRAL = re.compile(rb"\\u[dD][89abAB]")


@dataclass(kw_only=True)
class JsonSize:
    values: int = 0
    containers: int = 0
    depth: int = 0
    width: int = 1  # Python gives every character of a string the bytes of its widest


def size_of(raw: bytes) -> JsonSize:
    """Measures JSON from its punctuation, without parsing it."""
    size = JsonSize()
    is_in_string = False
    level = 0
    bracket_count = 0
    for stretch in _stretches(raw):
        size.width = max(size.width, _width(stretch))
        # With the escaped quotes gone, every second part is inside a string.
        parts = stretch.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
        outside_strings = b"".join(parts[1::2] if is_in_string else parts[::2])
        quote_count = len(parts) - 1
        if quote_count % 2 == 1:
            is_in_string = not is_in_string
        size.values += outside_strings.count(b",")
        brackets = outside_strings.translate(None, _NOT_BRACKETS)
        if brackets:
            codes = np.frombuffer(brackets, np.uint8)
            is_opening = (codes == ord("[")) | (codes == ord("{"))
            levels = level + np.where(is_opening, 1, -1).cumsum()
            size.depth = max(size.depth, int(levels.max()))
            level = int(levels[-1])
            bracket_count += len(brackets)
    size.containers = bracket_count // 2
    size.values += size.containers
    return size


def read_json(raw: bytes) -> Any:
    """Half of a surrogate pair, which JavaScript leaves when it cuts a string, becomes U+FFFD."""
    try:
        return from_json(raw, allow_inf_nan=False)
    except ValueError:
        _check_utf8(raw)
    whole = io.BytesIO()
    for stretch in _stretches(raw):
        whole.write(_SURROGATE.sub(lambda match: _REPLACEMENT if match[1] else match[0], stretch))
    return from_json(whole.getvalue(), allow_inf_nan=False)


def _stretches(raw: bytes) -> Iterator[bytes]:
    return (match[0] for match in _STRETCH.finditer(raw))


def _width(stretch: bytes) -> int:
    """Returns at least the bytes that Python needs for the widest character."""
    highest = 0 if stretch.isascii() else np.frombuffer(stretch, np.uint8).max()
    if highest >= 0xF0 or _ASTRAL.search(stretch):
        return 4
    return 2 if highest or b"\\u" in stretch else 1


def _check_utf8(raw: bytes) -> None:
    start = 0
    while start < len(raw):
        end = start + CHUNK_LENGTH
        is_last = end >= len(raw)
        try:
            _, consumed = codecs.utf_8_decode(raw[start:end], "strict", is_last)
        except UnicodeDecodeError as error:
            error.start += start
            raise
        start += consumed
