"""The slots of a masked reply: what stands in each, and the latest guess for those still open."""

import numpy as np

from denoised.decoding.constrained import Choose, Matcher, follow
from denoised.decoding.reply import Draft, Reply, TokenLogprobs
from denoised.decoding.task import Task
from denoised.steps.arrays import Ints
from denoised.steps.sampling import SampleResult


class Slots:
    def __init__(self, task: Task, tokens: Ints, matcher: Matcher | None) -> None:
        """`tokens` are masks, and a view of the sequence."""
        self.reply = Reply(task)
        self.tokens = tokens
        self._mask = task.traits.mask_token
        self._top_logprobs = task.top_logprobs
        self._matcher = matcher
        self._guesses = tokens.copy()
        self._confidence = np.zeros(len(tokens), np.float32)

    def open_in(self, start: int, end: int) -> Ints:
        return (start + np.flatnonzero(self.tokens[start:end] == self._mask)).astype(np.int32)

    def commit(self, slots: Ints, result: SampleResult, chosen: np.ndarray) -> None:
        self._guesses[slots], self._confidence[slots] = result.drawn, result.confidence
        self.tokens[slots[chosen]] = result.drawn[chosen]
        if (count := self._top_logprobs) is not None:
            for row in np.flatnonzero(chosen).tolist():
                logprobs = TokenLogprobs.of(result, row, result.confidence[row], count)
                self.reply.logprobs[slots[row]] = logprobs

    def advance(self, choose: Choose = lambda *_: None) -> None:
        """Gives the reply all that is final now. `choose` counts slots from the reply's end."""
        start = len(self.reply.tokens)
        ahead, guesses = self.tokens[start:], self._guesses[start:]
        if not self._matcher:
            self.reply.extend(ahead[: self._first_mask(ahead)])
            return
        path = follow(self._matcher, ahead, ahead != self._mask, len(ahead), choose)
        count = len(path.tokens)
        expected = (guesses[:count] == path.tokens) | (guesses[:count] == self._mask)
        if path.overruled or not expected.all():  # later slots assumed another text, so reopen them
            ahead[count:] = guesses[count:] = self._mask
        ahead[:count] = path.tokens
        self.reply.extend(ahead[:count], path.supplied, complete=self._matcher.complete)

    def draft(self) -> Draft:
        start = len(self.reply.tokens)
        shown = slice(start, start + self._first_mask(self._guesses[start:]))
        settled = (self.tokens[shown] != self._mask) & (self._matcher is None)
        guesses, confidence = self._guesses[shown], self._confidence[shown]
        return Draft(guesses.tolist(), confidence.tolist(), settled.tolist())

    def _first_mask(self, tokens: Ints) -> int:
        found = np.flatnonzero(tokens == self._mask)
        return int(found[0]) if len(found) else len(tokens)
