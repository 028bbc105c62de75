"""Keeps words out of a reply as vLLM does: a token is banned where it would complete one."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from denoised.chat.tokenizer import Tokenizer
from denoised.steps.arrays import Flags

Endings = dict[bytes, set[int]]  # the tokens that complete a word, by the bytes before them


def endings_of(words: Iterable[str], tokenizer: Tokenizer) -> Endings:
    """Covers each way to split a word, or a model would only spell it with other tokens."""
    endings: Endings = defaultdict(set)
    for word in words:
        bare = word.lstrip(" ")
        for text in (bare, f" {bare}"):
            spelling = text.encode()
            for start in range(len(text)):
                tokens = tokenizer.encode(text[start:], add_bos=False)
                if not tokens:
                    continue
                piece = tokenizer.piece(tokens[-1])
                if spelling.endswith(piece):
                    endings[spelling.removesuffix(piece)].add(tokens[-1])
    return dict(endings)


class BadWordsMatcher:
    """A `Matcher` that allows any other text."""

    complete = False

    def __init__(self, endings: Endings, piece: Callable[[int], bytes], size: int) -> None:
        self._endings = endings
        self._piece = piece
        self._size = size
        self._begun = [b""]  # the ends of the reply that are short enough to start a word
        self._longest = max(map(len, endings))

    def accept(self, token: int) -> bool:
        if token in self._banned():
            return False
        recent = self._begun[-1] + self._piece(token)
        lengths = range(min(len(recent), self._longest) + 1)
        self._begun = [recent[len(recent) - length :] for length in lengths]
        return True

    def take_forced(self, most: int) -> list[int]:
        return []

    def allowed(self) -> Flags:
        allowed = np.ones(self._size, np.bool_)
        allowed[list(self._banned())] = False
        return allowed

    def copy(self) -> "BadWordsMatcher":
        return copy.copy(self)

    def _banned(self) -> set[int]:
        return {token for start in self._begun for token in self._endings.get(start, ())}
