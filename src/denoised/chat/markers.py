"""Tells a template's markers (special tokens) apart from the same characters in a user's text.

Before rendering, the first character of each marker in the user's text is escaped as a lone
surrogate, which no validated text can hold. What still looks like a marker afterwards is one.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from denoised.chat.effort import CHUNK_LENGTH, checkpoint, text_chunks

_FIRST_SURROGATE = 0xD800


class Markers:
    def __init__(self, tokens: dict[str, int]) -> None:
        self.tokens = {text: token for text, token in tokens.items() if len(text) > 1}
        any_marker = _alternatives(self.tokens) or "(?!)"
        self._pattern = re.compile(f"({any_marker})")
        self._starts = re.compile(f"(?={any_marker}).", re.DOTALL)
        self._prefixes = {text[:end] for text in self.tokens for end in range(1, len(text))}
        self._longest = max(map(len, self.tokens), default=0)
        firsts = sorted({text[0] for text in self.tokens})
        self._escape = {first: chr(_FIRST_SURROGATE + i) for i, first in enumerate(firsts)}
        self._unescape = {ord(escape): first for first, escape in self._escape.items()}

    def escape(self, value: Any) -> Any:
        """Escapes a JSON value, so that no string in it holds a marker or ends in part of one."""
        checkpoint()
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return self._escape_text(value) if isinstance(value, str) else value

    def unescape(self, text: str) -> str:
        return text.translate(self._unescape)

    def split(self, *texts: str) -> Iterator[str | int]:
        """Yields short pieces of the texts, still escaped, and the markers' ids between them."""
        for plain, marker in self._scan(text_chunks(*texts)):
            yield plain
            if marker:
                yield self.tokens[marker]

    def broken_up(self, pieces: Iterable[str], among: set[str]) -> Iterator[tuple[str, bool]]:
        """Cuts unescaped text inside each of these markers. Says of each piece if a cut follows."""
        for plain, marker in self._scan(pieces):
            if marker in among:
                yield plain + marker[0], True
                yield marker[1:], False
            else:
                yield plain + marker, False

    def _scan(self, pieces: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yields plain text and the marker after it, if any, however the text was cut."""
        text = ""
        for piece in chain(pieces, [None]):
            text += piece or ""
            if piece is not None and len(text) < CHUNK_LENGTH:
                continue
            # A marker that starts after `sure` may go on in the next piece.
            sure = len(text) if piece is None else len(text) - self._longest
            start = 0
            for match in self._pattern.finditer(text):
                if match.start() >= sure:
                    break
                yield text[start : match.start()], match[0]
                start = match.end()
            sure = max(start, sure)
            yield text[start:sure], ""
            text = text[sure:]

    def _escape_text(self, text: str) -> str:
        # A template may trim this string and put another right behind it.
        end = _trimmed_length(text)
        tail = range(max(end - self._longest, 0), end)
        unfinished = [at for at in tail if text[at:end] in self._prefixes]
        if not unfinished and not any(marker for _, marker in self._scan(text_chunks(text))):
            return text  # saves a copy of what may be many megabytes
        pieces = []
        for start in range(0, len(text), CHUNK_LENGTH):
            checkpoint()
            chunk = text[start : start + CHUNK_LENGTH + self._longest]
            escaped = self._starts.sub(lambda match: self._escape[match[0]], chunk)
            pieces.append(escaped[:CHUNK_LENGTH])
        for at in unfinished:
            index, offset = divmod(at, CHUNK_LENGTH)
            piece = pieces[index]
            pieces[index] = piece[:offset] + self._escape[text[at]] + piece[offset + 1 :]
        return "".join(pieces)


def _trimmed_length(text: str) -> int:
    """Returns the length of `text.rstrip()`, without making that copy."""
    for start in reversed(range(0, len(text), CHUNK_LENGTH)):
        if kept := text[start : start + CHUNK_LENGTH].rstrip():
            return start + len(kept)
    return 0


def _alternatives(words: Iterable[str]) -> str:
    """Builds a regex for the longest matching word, as a trie: there can be thousands of words."""
    branches: dict[str, list[str]] = {}
    may_end = False
    for word in words:
        if word:
            branches.setdefault(word[0], []).append(word[1:])
        else:
            may_end = True
    if not branches:
        return ""
    pattern = "|".join(re.escape(first) + _alternatives(rest) for first, rest in branches.items())
    return f"(?:{pattern})?" if may_end else f"(?:{pattern})"
