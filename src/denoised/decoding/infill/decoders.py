"""The two ways to write a middle: fill holes of growing size, or continue the prefix."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from denoised.decoding.decoder import Decoder, Setup, advance
from denoised.decoding.healing import HealingMatcher, respelled_length
from denoised.decoding.infill.cuts import ALTERNATIVES, Cut, Cuts
from denoised.decoding.reply import NO_PREVIEW, Preview, TokenLogprobs
from denoised.decoding.sampling import finite
from denoised.decoding.task import GenerateTask
from denoised.steps.arrays import Ints, every_row
from denoised.steps.sampling import SampleSpec, sample
from denoised.steps.segment import Output, Segment, Steps

_MEASURED_CUTS = 3  # of a hole: those with the best estimates. Each takes a step.
_FIRST_HOLE = 16
_CLEAR_GAIN = 1.0  # in nats

# These are in nats, and were chosen with `benchmarks.cursors`.
_TOKEN_COST = 0.15  # or a model that repeats itself would write on, as it is sure of each token
_PATIENCE = 3.0  # it writes on until a cut is this much better than what is likely to come
_HOPELESS = 4.0  # a cut that is estimated this far below the best is not measured


class Filler(Decoder, Protocol):
    """A decoder that fills its task's limit, with the suffix in view if it can."""

    def junction(self, middle: Ints, following: Ints, *, hidden: int, stored: int) -> Segment:
        """Predicts up to `hidden` of the tokens that follow this middle.

        The context has the causal K/V of the middle's first `stored` tokens.
        """


NewFiller = Callable[[GenerateTask[Any], Setup], Filler]


@dataclass(frozen=True, kw_only=True)
class _Middle:
    tokens: list[int]
    logprobs: dict[int, TokenLogprobs]
    fit: float
    is_at_limit: bool


class _Infill:
    """What both ways share."""

    scored_tokens: int  # of the suffix

    def __init__(
        self, task: GenerateTask[Any], setup: Setup, new_filler: NewFiller, largest_hole: int
    ) -> None:
        self.reply = task.new_reply()
        self._task = task
        self._setup = setup
        self._new_filler = new_filler
        taken_back = len(task.healing.tokens) if task.healing else 0
        self._largest = min(task.max_tokens + taken_back, largest_hole)
        self._stored = 0  # see `Filler.junction`
        self._first_token_at: float | None = None

    def preview(self) -> Preview:
        """Shows all tokens as unsettled, because the cut is not chosen yet."""
        written = self._filler.reply
        ahead = NO_PREVIEW if written.finish else self._filler.preview()
        confidence = [1.0] * len(written.tokens) + ahead.confidence
        return Preview.unsettled(written.tokens + ahead.tokens, confidence)

    def _fill(self, hole: int, has_enough: Callable[[], bool]) -> Steps:
        task = replace(self._task, max_tokens=hole, is_open_ended=False, top_logprobs=ALTERNATIVES)
        matcher = HealingMatcher(task, ends_reply=False) if task.healing else None
        self._filler = self._new_filler(task, replace(self._setup, matcher=matcher))
        written = self._filler.reply
        assert self._setup.spelling, "infill needs the vocabulary"
        self._cuts = Cuts(task, self._setup.spelling, written, self.scored_tokens)
        steps = self._filler.steps()
        segment = next(steps, None)
        while segment and not has_enough():
            segment = advance(steps, (yield segment))
            if written.tokens:
                self._first_token_at = self._first_token_at or time.monotonic()
        self._setup = replace(self._setup, prefilled=len(task.prompt))
        self.reply.blocks += written.blocks

    def _is_overdue(self) -> bool:
        seconds = self._task.time_limit
        if not seconds or not self._first_token_at:
            return False
        return time.monotonic() > self._first_token_at + seconds and self._cuts.has_line_break()

    def _measured(self, cut: Cut) -> Generator[Segment, Output, Cut]:
        """Returns the cut with its true fit."""
        middle = np.array(self._filler.reply.tokens[: cut.length], np.int32)
        following = np.array(self._cuts.following(cut), np.int32)
        segment = self._filler.junction(
            middle, following, hidden=self.scored_tokens, stored=min(self._stored, cut.length)
        )
        output = yield segment
        self._stored = cut.length
        rows = every_row(len(segment.outputs))
        logits = output.logits(rows)
        best_probability = finite(sample(logits, SampleSpec())).probability
        below_best = logits[rows, following[rows]] - logits.max(axis=1)
        return replace(cut, fit=float((below_best + np.log(best_probability)).sum()))

    def _middle(self, cut: Cut) -> _Middle:
        tokens = self._cuts.middle(cut)
        found = self._filler.reply.logprobs
        return _Middle(
            tokens=tokens,
            logprobs={
                position: found[min(position, cut.length)] for position in range(len(tokens))
            },
            fit=cut.fit,
            is_at_limit=cut.length == self._largest,
        )

    def _finish(self, middle: _Middle) -> None:
        self.reply.add_room(respelled_length(self._task, middle.tokens))
        is_too_long = len(middle.tokens) > self.reply.room
        self.reply.extend(middle.tokens, middle.logprobs)
        accepted = self._filler.reply.accepted_prediction
        self.reply.accepted_prediction = min(accepted, len(self.reply.tokens))
        self.reply.finish = "length" if middle.is_at_limit or is_too_long else "stop"


class HoleInfill(_Infill):
    """For a model that sees the suffix. It doubles the hole while that gives a better cut."""

    scored_tokens = 3

    def steps(self) -> Steps:
        best = _Middle(tokens=[], logprobs={}, fit=-np.inf, is_at_limit=False)
        hole = min(_FIRST_HOLE, self._largest)
        shortest = 0  # shorter middles were tried in a smaller hole
        while shortest <= hole:
            yield from self._fill(hole, has_enough=lambda: False)
            written = self._filler.reply
            cut = yield from self._best_cut(min(shortest, len(written.tokens)))
            if not cut or cut.fit < best.fit + _CLEAR_GAIN:
                break
            best = self._middle(cut)
            if written.finish == "stop" or _is_clearly_right(cut) or self._is_overdue():
                break
            shortest = hole + 1
            hole = min(2 * hole, self._largest)
        self._finish(best)

    def _best_cut(self, shortest: int) -> Generator[Segment, Output, Cut | None]:
        cuts = [cut for cut in self._cuts.update() if cut.length >= shortest]
        self._stored = 0
        measured = []
        for cut in sorted(cuts, key=lambda cut: -cut.fit)[:_MEASURED_CUTS]:
            measured.append((yield from self._measured(cut)))
            if _is_clearly_right(measured[-1]):
                break
        return max(measured, key=lambda cut: cut.fit, default=None)


class ContinuedInfill(_Infill):
    """For a causal model. It writes on for as long as a later cut could be the best."""

    scored_tokens = 8

    def steps(self) -> Steps:
        yield from self._fill(self._largest, self._has_enough)
        self._stored = max(len(self._filler.reply.tokens) - 1, 0)
        cuts = sorted(self._cuts.update(), key=_worth, reverse=True)[:_MEASURED_CUTS]
        cuts = [cut for cut in cuts if _worth(cut) > _worth(cuts[0]) - _HOPELESS]
        if len(cuts) > 1:
            # The longest goes first, so that each finds its middle's K/V in the context.
            longest_first = sorted(cuts, key=lambda cut: -cut.length)
            cuts = []
            for cut in longest_first:
                cuts.append((yield from self._measured(cut)))
        self._finish(self._middle(max(cuts, key=_worth)))

    def _has_enough(self) -> bool:
        cuts = self._cuts.update()
        closed = max((_worth(cut) for cut in cuts if not cut.is_open), default=-np.inf)
        # The open cuts stand for all that are still to come.
        coming = max((_worth(cut) for cut in cuts if cut.is_open), default=-np.inf)
        return closed > coming + _PATIENCE or self._is_overdue()


def _is_clearly_right(cut: Cut) -> bool:
    return cut.fit > -_CLEAR_GAIN


def _worth(cut: Cut) -> float:
    """The log-probability of a continued middle and then the suffix, less its tokens' cost."""
    return cut.logprob + cut.fit - _TOKEN_COST * cut.length
