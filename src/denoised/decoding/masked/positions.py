"""The positions of a masked reply: the token at each, and the latest guess for those still open."""

from typing import Any

import numpy as np

from denoised.decoding.constrained import Choose, Matcher, choose_none, follow
from denoised.decoding.reply import Preview, TokenLogprobs
from denoised.decoding.task import GenerateTask
from denoised.steps.arrays import Flags, Ints
from denoised.steps.sampling import SampleResult


class ReplyPositions:
    def __init__(self, task: GenerateTask[Any], tokens: Ints, matcher: Matcher | None) -> None:
        """`tokens` are masks, and a view of the whole sequence."""
        self.reply = task.new_reply()
        self.tokens = tokens
        self._mask = task.traits.mask_token
        self._top_logprobs = task.top_logprobs
        self._matcher = matcher
        self._guesses = tokens.copy()
        self._confidence = np.zeros(len(tokens), np.float32)

    def open_in(self, start: int, end: int) -> Ints:
        return (start + np.flatnonzero(self.tokens[start:end] == self._mask)).astype(np.int32)

    def commit(self, positions: Ints, result: SampleResult, chosen: Flags) -> None:
        """Writes the chosen rows of a step, and keeps the others as guesses."""
        self._guesses[positions] = result.drawn
        self._confidence[positions] = result.confidence
        self.tokens[positions[chosen]] = result.drawn[chosen]
        if self._top_logprobs is None:
            return
        for row in np.flatnonzero(chosen).tolist():
            logprobs = TokenLogprobs.of(result, row, result.confidence[row], self._top_logprobs)
            self.reply.logprobs[positions[row]] = logprobs

    def advance(self, choose: Choose = choose_none) -> None:
        """Gives the reply all that is final now. `choose` counts positions from the reply's end."""
        start = len(self.reply.tokens)
        ahead = self.tokens[start:]
        if not self._matcher:
            self.reply.extend(ahead[: self._first_mask(ahead)].tolist())
            return
        path = follow(self._matcher, ahead, ahead != self._mask, len(ahead), choose)
        count = len(path.tokens)
        guesses = self._guesses[start:]
        was_expected = (guesses[:count] == path.tokens) | (guesses[:count] == self._mask)
        if path.overruled or not was_expected.all():
            # The later positions assumed another text, so they are opened again.
            ahead[count:] = self._mask
            guesses[count:] = self._mask
        ahead[:count] = path.tokens
        self.reply.extend(path.tokens, path.supplied, complete=self._matcher.complete)

    def preview(self) -> Preview:
        start = len(self.reply.tokens)
        shown = slice(start, start + self._first_mask(self._guesses[start:]))
        tokens = self._guesses[shown].tolist()
        confidence = self._confidence[shown].tolist()
        if self._matcher:  # it may still refuse any of them
            return Preview.unsettled(tokens, confidence)
        settled = self.tokens[shown] != self._mask
        return Preview(tokens=tokens, confidence=confidence, settled=settled.tolist())

    def _first_mask(self, tokens: Ints) -> int:
        found = np.flatnonzero(tokens == self._mask)
        return int(found[0]) if len(found) else len(tokens)
