"""Masked diffusion: the reply starts as mask tokens, and each step commits some for good."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from denoised.decoding.constrained import Matcher, allowed_only
from denoised.decoding.decoder import Setup
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.masked.picking import Picker
from denoised.decoding.masked.positions import ReplyPositions
from denoised.decoding.masked.schedule import Block, blocks, quota, recomputed
from denoised.decoding.parameters import scheduled_length
from denoised.decoding.reply import Preview, TokenLogprobs
from denoised.decoding.sampling import adjustment
from denoised.decoding.task import GenerateTask
from denoised.steps.arrays import Ints, every_row
from denoised.steps.sampling import HOST_CHUNK, sample
from denoised.steps.segment import Attention, Output, Segment, Steps, host_output

_VICINITY = 16


@dataclass(frozen=True)
class _Outcome:
    """What one step did to the reply."""

    changed: Ints  # positions in the reply
    withheld_end: bool  # an end token was picked, but only a full pass may commit it


class MaskedDecoder:
    def __init__(
        self, task: GenerateTask[MaskedParameters], setup: Setup, rng: np.random.Generator
    ) -> None:
        self._task = task
        self._parameters = parameters = task.parameters
        self._rng = rng
        self._mask = task.traits.mask_token
        self._is_constrained = setup.matcher is not None
        self._reply_start = len(task.prompt)
        self._first_stale = 0  # the position in the sequence from which the K/V is out of date
        masks = np.full(task.max_tokens, self._mask, np.int32)
        self._sequence = np.concatenate([task.prompt.tokens, masks, task.suffix])
        reply_tokens = self._sequence[self._reply_start : self._reply_start + task.max_tokens]
        self._positions = ReplyPositions(task, reply_tokens, setup.matcher)
        self._steady_adjustment = adjustment(task, masks, masks[:0])
        # Guidance runs two sequences through one context, so neither can keep its K/V.
        self._uses_cache = (
            parameters.dual_cache and task.traits.has_cache and not parameters.guidance_scale
        )
        self.reply = self._positions.reply

    def steps(self) -> Steps:
        self._positions.advance()  # a grammar may force the start
        task = self._task
        round_length = scheduled_length(task.max_tokens, is_open_ended=task.is_open_ended)
        for block in blocks(self._parameters, task.max_tokens, round_length):
            starts_round = block.start % round_length == 0
            if self._may_stop() or (starts_round and self.reply.finish):
                return
            yield from self._fill(block)
            self.reply.blocks += 1

    def preview(self) -> Preview:
        return self._positions.preview()

    def junction(self, middle: Ints, following: Ints, *, hidden: int, stored: int) -> Segment:
        suffix = following[:_VICINITY].copy()
        hidden = min(hidden, len(suffix))
        suffix[:hidden] = self._mask
        sequence = np.concatenate([self._task.prompt.tokens, middle, suffix])
        predicts_middle = self._reply_start - self._task.traits.shift
        start = predicts_middle if self._uses_cache else 0
        return Segment(
            tokens=sequence[start:],
            start=start,
            kv_length=len(sequence),
            attention=Attention.BIDIRECTIONAL,
            outputs=predicts_middle + len(middle) - start + every_row(hidden),
        )

    def _fill(self, block: Block) -> Steps:
        parameters = self._parameters
        stale = None  # the positions that changed, once the cache holds this block
        needs_full_pass = False
        for step in count():  # only a grammar, by reopening positions, can outlast the steps
            masked = self._positions.open_in(block.start, block.end)
            if not len(masked) or self._may_stop():
                return
            least = quota(parameters, block, step, len(masked), self._rng)
            if parameters.confidence_threshold or parameters.confidence_factor:
                least = max(least, 1)
            elif not least:
                continue  # the pass would change nothing
            if needs_full_pass:
                rows = range(self._kv_length(block))
            else:
                rows = self._rows(block, masked, stale, least)
            outcome = yield from self._step(block, rows, masked, least)
            # End tokens that were withheld get a full pass, once nothing else moves the block on.
            is_stalled = len(masked) <= len(self._positions.open_in(block.start, block.end))
            needs_full_pass = outcome.withheld_end and (is_stalled or step >= block.steps - 1)
            stale = outcome.changed if self._uses_cache else None
            self._first_stale = self._reply_start + int(outcome.changed.min(initial=block.end))

    def _kv_length(self, block: Block) -> int:
        if self._task.is_infill:
            return len(self._sequence)
        if not self._parameters.short_tail:
            return self._reply_start + block.round_end
        tail_end = self._reply_start + block.end + self._parameters.tail_length
        return min(len(self._sequence), tail_end)

    def _rows(self, block: Block, masked: Ints, stale: Ints | None, least: int) -> range:
        """Chooses the positions of the sequence that a step computes."""
        reply_start = self._reply_start
        if stale is not None:
            first_row = reply_start - self._task.traits.shift
            whole = range(first_row + block.start, reply_start + block.end)
            return recomputed(
                self._parameters, whole, first_row + masked, reply_start + stale, least
            )
        start = 0
        if self._uses_cache and self._parameters.vicinity_refresh:
            start = max(min(reply_start + block.start - _VICINITY, self._first_stale), 0)
        return range(start, self._kv_length(block))

    def _step(
        self, block: Block, rows: range, masked: Ints, least: int
    ) -> Generator[Segment, Output, _Outcome]:
        """Predicts those of the masked positions that the rows reach, and commits the surest."""
        predicting = masked + (self._reply_start - self._task.traits.shift)
        outputs = predicting[predicting < rows.stop] - rows.start
        predicted = masked[: len(outputs)]
        picker = self._picker(self._positions.tokens, predicted)
        segment = Segment(
            tokens=self._sequence[rows.start : rows.stop].copy(),
            start=rows.start,
            kv_length=self._kv_length(block),
            attention=Attention.BIDIRECTIONAL,
            outputs=outputs,
            sampling=picker.spec,
        )
        if self._parameters.guidance_scale:
            output = yield from self._guided(segment)
        else:
            output = yield segment
        is_full_pass = len(rows) == segment.kv_length
        may_end = is_full_pass or not self._parameters.end_needs_full_pass
        return self._commit(output, picker, predicted, least, may_end=may_end)

    def _guided(self, segment: Segment) -> Generator[Segment, Output, Output]:
        """Runs the segment with and without its prompt, and pushes the logits apart."""
        rows = every_row(len(segment.outputs))
        scale = np.float32(self._parameters.guidance_scale)
        unsampled = replace(segment, sampling=None)
        logits = (yield unsampled).logits(rows)
        without_prompt = segment.tokens.copy()
        without_prompt[: self._reply_start] = self._mask
        unguided = yield replace(unsampled, tokens=without_prompt)
        for start in range(0, len(rows), HOST_CHUNK):  # in place, as whole rows are large
            chunk = slice(start, start + HOST_CHUNK)
            logits[chunk] += scale * (logits[chunk] - unguided.logits(rows[chunk]))
        return host_output(logits, segment.sampling)

    def _commit(
        self, output: Output, picker: Picker, predicted: Ints, least: int, *, may_end: bool
    ) -> _Outcome:
        before = self._positions.tokens.copy()
        picks = picker.pick(output.samples)
        # Under a grammar the first open position is always committed, so that the matcher moves on.
        chosen = picks.to_commit(self._parameters, least, with_first=self._is_constrained)
        barred = frozenset() if may_end else self._task.traits.end_tokens
        is_barred = np.array([token in barred for token in picks.result.drawn.tolist()])
        withheld_end = bool((chosen & is_barred).any())
        self._positions.commit(predicted, picks.result, chosen & ~is_barred)

        def choose(index: int, matcher: Matcher) -> tuple[int, TokenLogprobs] | None:
            nonlocal withheld_end
            rows = np.flatnonzero(predicted == len(self.reply.tokens) + index)
            if not len(rows):
                return None
            again = self._picker(before, predicted[rows])
            logits = allowed_only(output, int(rows[0]), matcher)
            result = again.pick(sample(logits, again.spec)).result
            token = int(result.drawn[0])
            if token in barred:
                withheld_end = True
                return None
            alternatives = self._task.top_logprobs or 0
            return token, TokenLogprobs.of(result, 0, result.confidence[0], alternatives)

        self._positions.advance(choose)
        changed = np.flatnonzero(self._positions.tokens != before).astype(np.int32)
        return _Outcome(changed, withheld_end)

    def _picker(self, written: Ints, predicted: Ints) -> Picker:
        task = self._task
        if task.penalties.follow_the_reply or task.min_tokens:
            change = adjustment(task, written, predicted)
        else:
            change = self._steady_adjustment
        return Picker(
            self._parameters,
            self._rng,
            rows=len(predicted),
            adjustment=change,
            alternatives=task.top_logprobs or 0,
        )

    def _may_stop(self) -> bool:
        stops_early = self._parameters.early_stop or self._is_constrained
        return stops_early and self.reply.finish is not None
