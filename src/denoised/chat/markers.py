"""Tells a template's markers (special tokens) apart from the same characters in a user's text.

Before rendering, the first character of each marker in the user's text is escaped as a lone
surrogate, which no validated text can hold. What still looks like a marker afterwards is one.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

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
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._starts.sub(lambda match: self._escape[match[0]], value)
        # A template may trim this string and put another right behind it.
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start:end] in self._prefixes:
                text = text[:start] + self._escape[text[start]] + text[start + 1 :]
        return text

    def unescape(self, text: str) -> str:
        return text.translate(self._unescape)

    def split(self, text: str) -> Iterator[str | int]:
        """Yields the pieces of text, still escaped, and the markers' token ids between them."""
        start = 0
        for match in self._pattern.finditer(text):
            yield text[start : match.start()]
            yield self.tokens[match[0]]
            start = match.end()
        yield text[start:]

    def broken_up(self, text: str, among: set[str]) -> Iterator[str]:
        """Cuts unescaped text inside each of these markers, so that no piece holds a whole one."""
        start = 0
        for match in self._pattern.finditer(text):
            if match[0] in among:
                yield text[start : match.start() + 1]
                start = match.start() + 1
        yield text[start:]


def _alternatives(words: Iterable[str]) -> str:
    """Builds a regex for the longest matching word. It is a trie, as there can be thousands."""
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
    return f"(?:{pattern})" + "?" * may_end
