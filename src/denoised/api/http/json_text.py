"""Sizes and parses JSON. Only the parser is given all of it at once, as such calls hold the GIL."""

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
class Shape:
    values: int = 0
    containers: int = 0
    depth: int = 0
    width: int = 1  # Python gives every character of a string the bytes of its widest


def shape_of(raw: bytes) -> Shape:
    shape, in_string, level, brackets_seen = Shape(), 0, 0, 0
    for stretch in _stretches(raw):
        shape.width = max(shape.width, _width(stretch))
        parts = stretch.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
        structure = b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
        shape.values += structure.count(b",")
        if brackets := structure.translate(None, _NOT_BRACKETS):
            codes = np.frombuffer(brackets, np.uint8)
            levels = level + np.where((codes == ord("[")) | (codes == ord("{")), 1, -1).cumsum()
            shape.depth, level = max(shape.depth, int(levels.max())), int(levels[-1])
            brackets_seen += len(brackets)
    shape.containers = brackets_seen // 2
    shape.values += shape.containers
    return shape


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
    highest = 0 if stretch.isascii() else np.frombuffer(stretch, np.uint8).max()
    if highest >= 0xF0 or _ASTRAL.search(stretch):
        return 4
    return 2 if highest or b"\\u" in stretch else 1


def _check_utf8(raw: bytes) -> None:
    start = 0
    while start < len(raw):
        end = start + CHUNK_LENGTH
        try:
            start += codecs.utf_8_decode(raw[start:end], "strict", end >= len(raw))[1]
        except UnicodeDecodeError as error:
            error.start += start
            raise
