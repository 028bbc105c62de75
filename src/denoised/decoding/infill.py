"""Infill of unknown length: fills a long hole, and cuts the text where the suffix fits best."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from denoised.decoding.decoder import Decoder, Setup
from denoised.decoding.reply import NO_PREVIEW, Preview, Reply
from denoised.decoding.sampling import finite
from denoised.decoding.task import GenerateTask
from denoised.steps.arrays import Ints, every_row
from denoised.steps.sampling import SampleSpec, sample
from denoised.steps.segment import Output, Segment, Steps

_FIRST_HOLE = 16
_HIDDEN = 3  # the suffix's first tokens, which the model is asked to predict at each cut
_CLEAR_GAIN = 1.0  # in nats


class Filler(Decoder, Protocol):
    """A decoder that fills its task's limit, with the suffix in view if it can."""

    def junction(self, middle: Ints, hidden: int) -> Segment:
        """Predicts up to `hidden` of the suffix's first tokens, after this middle."""


@dataclass(frozen=True, kw_only=True)
class _Cut:
    fit: float  # the log-probability of the suffix's first tokens
    length: int
    written: Reply

    @property
    def is_clearly_right(self) -> bool:
        return self.fit > -_CLEAR_GAIN


class InfillDecoder:
    def __init__(
        self,
        task: GenerateTask[Any],
        setup: Setup,
        new_filler: Callable[[GenerateTask[Any], Setup], Filler],
        largest_hole: int,
    ) -> None:
        self.reply = task.new_reply()
        self._task = task
        self._setup = setup
        self._new_filler = new_filler
        self._largest = min(task.max_tokens, largest_hole)

    def steps(self) -> Steps:
        best = _Cut(fit=-np.inf, length=0, written=self.reply)
        hole = min(_FIRST_HOLE, self._largest)
        shortest = 0  # shorter middles were tried in a smaller hole
        while shortest <= hole:
            written = yield from self._fill(hole)
            cut = yield from self._best_cut(written, min(shortest, len(written.tokens)))
            if cut.fit < best.fit + _CLEAR_GAIN:
                break
            best = cut
            if written.finish == "stop" or best.is_clearly_right:
                break
            shortest = hole + 1
            hole = min(2 * hole, self._largest)
        self.reply.extend(best.written.tokens[: best.length], best.written.logprobs)
        self.reply.finish = "length" if best.length == self._largest else "stop"

    def preview(self) -> Preview:
        """Shows all tokens as unsettled, because the cut is not chosen yet."""
        written = self._filler.reply
        ahead = NO_PREVIEW if written.finish else self._filler.preview()
        confidence = [1.0] * len(written.tokens) + ahead.confidence
        return Preview.unsettled(written.tokens + ahead.tokens, confidence)

    def _fill(self, hole: int) -> Generator[Segment, Output, Reply]:
        task = replace(self._task, max_tokens=hole, is_open_ended=False)
        self._filler = self._new_filler(task, self._setup)
        yield from self._filler.steps()
        self._setup = replace(self._setup, prefilled=len(self._task.prompt))
        self.reply.blocks += self._filler.reply.blocks
        return self._filler.reply

    def _best_cut(self, written: Reply, shortest: int) -> Generator[Segment, Output, _Cut]:
        middle = np.array(written.tokens, np.int32)
        cuts = []
        for length in range(shortest, len(middle) + 1):
            fit = yield from self._fit(middle[:length])
            cuts.append(_Cut(fit=fit, length=length, written=written))
            if cuts[-1].is_clearly_right:
                break
        return max(cuts, key=lambda cut: cut.fit)

    def _fit(self, middle: Ints) -> Generator[Segment, Output, float]:
        segment = self._filler.junction(middle, _HIDDEN)
        output = yield segment
        rows = every_row(len(segment.outputs))
        logits = output.logits(rows)
        best_probability = finite(sample(logits, SampleSpec())).probability
        below_best = logits[rows, self._task.suffix[rows]] - logits.max(axis=1)
        return float((below_best + np.log(best_probability)).sum())
