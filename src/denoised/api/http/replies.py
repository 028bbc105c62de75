"""Writes JSON in pieces, so that a large reply is never whole in memory, nor stalls the loop."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from starlette.responses import Response, StreamingResponse

from denoised.chat.effort import CHUNK_LENGTH, text_chunks
from denoised.errors import RequestError, as_request_error

_PLAIN = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_WHOLE_BYTES = 256 << 10  # a reply up to this size has a Content-Length
_VALUE_CHARACTERS = 16  # about what an item of a list or an object takes, beside its text
_ITEMS_AT_ONCE = 32


@dataclass(frozen=True)
class Mapped:
    """An array whose items are made only as they are written. Each must be small."""

    make: Callable[[Any], Any]
    sources: Collection[Any]


@dataclass(frozen=True)
class Joined:
    """A string whose parts are made only as they are written, which can be done once."""

    parts: Iterable[str]


Ended = Callable[[RequestError | None], None]


async def json_response(value: Any, ended: Ended = lambda _: None) -> Response:
    """Calls `ended` after the last piece, or with a failure that comes too late to be raised."""
    head = bytearray()
    rest = paced(json_pieces(value, _PLAIN))
    async for piece in rest:
        head += piece
        if len(head) > _WHOLE_BYTES:
            pieces = _after(bytes(head), rest, ended)
            return StreamingResponse(pieces, media_type="application/json")
    ended(None)
    return Response(bytes(head), media_type="application/json")


async def paced(pieces: Iterable[str]) -> AsyncIterator[bytes]:
    """Gathers pieces to a useful size, and lets other tasks run between them."""
    gathered = bytearray()
    for piece in pieces:
        gathered += piece.encode()
        if len(gathered) >= CHUNK_LENGTH:
            yield bytes(gathered)
            gathered.clear()
            await asyncio.sleep(0)
    if gathered:
        yield bytes(gathered)


def json_pieces(value: Any, encoder: json.JSONEncoder) -> Iterator[str]:
    """Yields in short pieces what the encoder would give at once."""
    if _is_small(value):
        yield encoder.encode(value)
    elif isinstance(value, str | Joined):
        parts = [value] if isinstance(value, str) else value.parts
        yield '"'
        for chunk in chain.from_iterable(map(text_chunks, parts)):
            yield encoder.encode(chunk)[1:-1]
        yield '"'
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield "," if index else "{"
            yield from json_pieces(key, encoder)
            yield ":"
            yield from json_pieces(item, encoder)
        yield "}"
    else:
        yield "["
        yield from _items(value, encoder)
        yield "]"


def _items(array: list[Any] | Mapped, encoder: json.JSONEncoder) -> Iterator[str]:
    items = map(array.make, array.sources) if isinstance(array, Mapped) else iter(array)
    comma = ""
    while batch := list(islice(items, _ITEMS_AT_ONCE)):
        if isinstance(array, Mapped) or _is_small(batch):
            yield comma + encoder.encode(batch)[1:-1]
        else:
            for index, item in enumerate(batch):
                yield "," if index else comma
                yield from json_pieces(item, encoder)
        comma = ","


def _is_small(whole: Any) -> bool:
    """Estimates whether a value's JSON fits one chunk. It stops early on a large value."""
    room = CHUNK_LENGTH
    values = [whole]
    for value in values:  # this list grows as containers are opened
        if isinstance(value, str):
            room -= len(value)
        elif isinstance(value, int):
            room -= value.bit_length() // 3  # about its digits
        elif isinstance(value, list | dict):
            room -= _VALUE_CHARACTERS * len(value)
            if room < 0:
                return False
            values += value
            if isinstance(value, dict):
                values += value.values()
        elif isinstance(value, Mapped | Joined):
            return False
        if room < 0:
            return False
    return True


async def _after(first: bytes, rest: AsyncIterator[bytes], ended: Ended) -> AsyncIterator[bytes]:
    yield first
    try:
        async for piece in rest:
            yield piece
    except Exception as error:
        ended(as_request_error(error))  # the client is left with JSON that it cannot parse
    else:
        ended(None)
