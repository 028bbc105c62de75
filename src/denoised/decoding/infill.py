"""Infill of unknown length: fills a long hole, and cuts the text where the suffix fits best."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from denoised.decoding.method import Decoder
from denoised.decoding.reply import Draft, Reply
from denoised.decoding.sampling import finite
from denoised.decoding.task import Task
from denoised.steps.arrays import Ints, every_row
from denoised.steps.sampling import SampleSpec, sample
from denoised.steps.segment import Output, Segment

_FIRST_HOLE = 16
_HIDDEN = 3  # the suffix's first tokens, which the model is asked to predict at each cut
_CLEAR_GAIN = 1.0  # in nats


class Filler(Decoder, Protocol):
    """A decoder that fills its task's limit, with the suffix in view if it can."""

    def junction(self, middle: Ints, hidden: int) -> Segment:
        """Predicts up to `hidden` of the suffix's first tokens, after this middle."""


@dataclass(frozen=True)
class _Cut:
    fit: float
    length: int
    written: Reply


class InfillDecoder:
    def __init__(self, task: Task, filler: Callable[[Task], Filler], largest_hole: int) -> None:
        self.reply = Reply(task)
        self._task = task
        self._new_filler = filler
        self._largest = min(task.max_tokens, largest_hole)

    def steps(self) -> Generator[Segment, Output, None]:
        best, tried, hole = _Cut(-np.inf, 0, self.reply), -1, min(_FIRST_HOLE, self._largest)
        while tried < hole:
            self._filler = self._new_filler(replace(self._task, max_tokens=hole))
            yield from self._filler.steps()
            written = self._filler.reply
            self.reply.blocks += written.blocks
            cut = yield from self._best_cut(written, min(tried + 1, len(written.tokens)))
            if cut.fit < best.fit + _CLEAR_GAIN:
                break
            best = cut
            if written.finish == "stop" or best.fit > -_CLEAR_GAIN:
                break
            tried, hole = hole, min(2 * hole, self._largest)
        middle = np.array(best.written.tokens[: best.length], np.int32)
        self.reply.extend(middle, best.written.logprobs)
        self.reply.finish = "length" if best.length == self._largest else "stop"

    def draft(self) -> Draft:
        """Nothing is settled until the cut is chosen."""
        written, ahead = self._filler.reply, self._filler.draft()
        ahead = Draft([], [], []) if written.finish else ahead
        tokens = written.tokens + ahead.tokens
        return Draft(tokens, [1.0] * len(written.tokens) + ahead.confidence, [False] * len(tokens))

    def _best_cut(self, written: Reply, shortest: int) -> Generator[Segment, Output, _Cut]:
        middle, cuts = np.array(written.tokens, np.int32), []
        for length in range(shortest, len(middle) + 1):
            segment = self._filler.junction(middle[:length], _HIDDEN)
            every = every_row(len(segment.outputs))
            logits = (yield segment).logits(every)
            likeliest = finite(sample(logits, SampleSpec())).probability
            behind = logits[every, self._task.suffix[every]] - logits.max(axis=1)
            cuts.append(_Cut(float((behind + np.log(likeliest)).sum()), length, written))
            if cuts[-1].fit > -_CLEAR_GAIN:
                break
        return max(cuts, key=lambda cut: cut.fit)
