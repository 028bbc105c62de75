"""Decodes a reply's tokens, and finds the stop strings that spell a special token or a marker.

The parser takes those out of the answer, so they must be found before it reads them.
"""

import codecs
import copy
import re
from collections.abc import Collection, Iterable

from denoised.chat.scanner import Scanner
from denoised.chat.tokenizer import Tokenizer

Unit = str | int  # text, or a special token

# For the scanner a special token is a pair of surrogates, which decoded text cannot hold.
_HIGH, _LOW, _HALF = 0xD800, 0xDC00, 1024
_PAIR = re.compile("([\ud800-\udbff][\udc00-\udfff])")


class TokenText:
    def __init__(
        self, tokenizer: Tokenizer, special: Collection[int], stops: Iterable[str] = ()
    ) -> None:
        """The `special` tokens stay tokens, and all others become text."""
        self._piece = tokenizer.vocabulary.piece
        self._special = special
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = {_coded(tokenizer.markers.split(stop)): stop for stop in stops}
        self._scanner = Scanner(self._stops)

    def feed(self, token: int, *, may_stop: bool = False) -> tuple[list[Unit], str | None]:
        """Returns what is surely no part of a stop string, and the one that follows it, if any."""
        if token in self._special:
            text = self._utf8.decode(b"", final=True) + _coded([token])
        else:
            text = self._utf8.decode(self._piece(token))
        if not (may_stop and self._stops):
            return _units(text), None
        plain, found = self._scanner.feed(text)
        if not found:
            return _units(plain), None
        self._scanner.flush()
        self._utf8.reset()
        return _units(plain), self._stops[found]

    def flush(self) -> list[Unit]:
        return _units(self._scanner.flush() + self._utf8.decode(b"", final=True))

    def copy(self) -> "TokenText":
        other = copy.copy(self)
        other._utf8 = copy.copy(self._utf8)
        other._scanner = self._scanner.copy()
        return other


def _coded(units: Iterable[Unit]) -> str:
    return "".join(
        unit if isinstance(unit, str) else chr(_HIGH + unit // _HALF) + chr(_LOW + unit % _HALF)
        for unit in units
    )


def _units(coded: str) -> list[Unit]:
    return [
        (ord(part[0]) - _HIGH) * _HALF + ord(part[1]) - _LOW if index % 2 else part
        for index, part in enumerate(_PAIR.split(coded))
        if part
    ]
