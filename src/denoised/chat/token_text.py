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
_FIRST_HIGH = 0xD800
_FIRST_LOW = 0xDC00
_LOW_SURROGATES = 1024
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

    def feed(
        self, token: int, *, may_stop: bool = False, skip: int = 0
    ) -> tuple[list[Unit], str | None]:
        """Returns what is surely no part of a stop string, and the stop that follows, if any.

        The token's first `skip` bytes are left out.
        """
        if token in self._special:
            text = self._utf8.decode(b"", final=True) + _coded([token])
        else:
            text = self._utf8.decode(self._piece(token)[skip:])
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


def stops_with_markers(
    stops: Iterable[str], tokenizer: Tokenizer, markers: Iterable[str]
) -> list[str]:
    """Returns the stop strings that spell a special token, or a tag among the markers."""
    tags = [marker for marker in markers if len(marker) > 1]
    found = []
    for stop in stops:
        has_tag = any(tag in stop for tag in tags)
        if has_tag or any(isinstance(unit, int) for unit in tokenizer.markers.split(stop)):
            found.append(stop)
    return found


def _coded(units: Iterable[Unit]) -> str:
    coded = ""
    for unit in units:
        if isinstance(unit, str):
            coded += unit
        else:
            high, low = divmod(unit, _LOW_SURROGATES)
            coded += chr(_FIRST_HIGH + high) + chr(_FIRST_LOW + low)
    return coded


def _units(coded: str) -> list[Unit]:
    units: list[Unit] = []
    for index, part in enumerate(_PAIR.split(coded)):
        if index % 2:  # `split` puts each pair between two texts
            high = ord(part[0]) - _FIRST_HIGH
            low = ord(part[1]) - _FIRST_LOW
            units.append(high * _LOW_SURROGATES + low)
        elif part:
            units.append(part)
    return units
