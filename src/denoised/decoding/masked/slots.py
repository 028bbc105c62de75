"""The slots of a masked reply: what stands in each, and the latest guess for those still open."""

import numpy as np

from denoised.decoding.guiding import Choose, Guide, follow
from denoised.decoding.reply import Draft, Odds, Reply
from denoised.decoding.task import Task
from denoised.steps import Ints, Summary


class Slots:
    def __init__(self, task: Task, tokens: Ints, guide: Guide | None) -> None:
        """`tokens` are masks, and a view of the sequence."""
        self.reply = Reply(task)
        self.tokens = tokens
        self._mask = task.traits.mask_token
        self._top_logprobs = task.top_logprobs
        self._guide = guide
        self._guesses = tokens.copy()
        self._sureness = np.zeros(len(tokens), np.float32)

    def open_in(self, start: int, end: int) -> Ints:
        return (start + np.flatnonzero(self.tokens[start:end] == self._mask)).astype(np.int32)

    def commit(self, slots: Ints, summary: Summary, chosen: np.ndarray) -> None:
        self._guesses[slots], self._sureness[slots] = summary.drawn, summary.confidence
        self.tokens[slots[chosen]] = summary.drawn[chosen]
        if (count := self._top_logprobs) is not None:
            for row in np.flatnonzero(chosen).tolist():
                self.reply.odds[slots[row]] = Odds.of(summary, row, summary.confidence[row], count)

    def advance(self, choose: Choose = lambda *_: None) -> None:
        """Gives the reply all that is final now. `choose` counts slots from the reply's end."""
        start = len(self.reply.tokens)
        ahead, guesses = self.tokens[start:], self._guesses[start:]
        if not self._guide:
            self.reply.extend(ahead[: self._first_mask(ahead)])
            return
        path = follow(self._guide, ahead, ahead != self._mask, len(ahead), choose)
        count = len(path.tokens)
        expected = (guesses[:count] == path.tokens) | (guesses[:count] == self._mask)
        if path.overruled or not expected.all():  # later slots were to continue another text
            ahead[count:] = guesses[count:] = self._mask
        ahead[:count] = path.tokens
        self.reply.extend(ahead[:count], path.supplied, complete=self._guide.complete)

    def draft(self) -> Draft:
        start = len(self.reply.tokens)
        shown = slice(start, start + self._first_mask(self._guesses[start:]))
        settled = (self.tokens[shown] != self._mask) & (self._guide is None)
        return Draft(
            self._guesses[shown].tolist(), self._sureness[shown].tolist(), settled.tolist()
        )

    def _first_mask(self, tokens: Ints) -> int:
        found = np.flatnonzero(tokens == self._mask)
        return int(found[0]) if len(found) else len(tokens)
