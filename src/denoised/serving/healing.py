"""Chooses the tokens to take back from a prompt's end. See `decoding/healing.py`."""

from bisect import bisect_left, bisect_right
from functools import cached_property

import numpy as np

from denoised.chat.tokenizer import Tokenizer
from denoised.decoding.prompt import Prompt
from denoised.decoding.task import Healing, Traits
from denoised.steps.arrays import Ints

_MOST_TAKEN_BACK = 3


class Healer:
    def __init__(self, tokenizer: Tokenizer, traits: Traits) -> None:
        self._tokenizer = tokenizer
        self._never_text = {*tokenizer.silent, *traits.end_tokens, traits.mask_token}

    def healing(self, prompt: Prompt) -> Healing | None:
        """Goes back to the first token from which one longer token could spell all the rest."""
        first = max([1, len(prompt) - _MOST_TAKEN_BACK, *(span.end for span in prompt.spans)])
        text = b""
        longer: list[Ints] = []
        healing = None
        for position in reversed(range(first, len(prompt))):
            token = int(prompt.tokens[position])
            piece = self._tokenizer.piece(token)
            if token in self._never_text or not piece:
                break
            text = piece + text
            longer.insert(0, self._starting_with(text))
            if len(longer[0]):
                healing = Healing(tokens=prompt.tokens[position:], text=text, longer=tuple(longer))
        return healing

    def _starting_with(self, text: bytes) -> Ints:
        """Returns the tokens that spell this text and more."""
        tokens = self._in_order
        piece = self._tokenizer.piece
        start = bisect_right(tokens, text, key=lambda token: piece(int(token)))
        end = bisect_left(
            tokens, True, start, key=lambda token: not piece(int(token)).startswith(text)
        )
        return tokens[start:end]

    @cached_property
    def _in_order(self) -> Ints:
        """The tokens that are text, sorted by their bytes."""
        vocabulary = self._tokenizer.vocabulary
        tokens = set(range(vocabulary.size)) - self._never_text
        return np.array(sorted(tokens, key=vocabulary.piece), np.int32)
