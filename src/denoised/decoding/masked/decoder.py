"""Masked diffusion: the reply starts as mask tokens, and each step commits some for good."""

from collections.abc import Generator
from dataclasses import replace
from itertools import count

import numpy as np

from denoised.decoding.constrained import Matcher, allowed_only
from denoised.decoding.masked.parameters import MaskedParams
from denoised.decoding.masked.picking import Picker, Picks
from denoised.decoding.masked.positions import Slots
from denoised.decoding.masked.schedule import Block, blocks, quota, recomputed
from denoised.decoding.method import Setup
from denoised.decoding.reply import Draft, TokenLogprobs
from denoised.decoding.sampling import adjustment
from denoised.decoding.task import Task
from denoised.steps.arrays import Floats, Ints, every_row
from denoised.steps.sampling import HOST_CHUNK, sample
from denoised.steps.segment import Attention, Output, Segment, host_output

_VICINITY = 16


class MaskedDecoder:
    def __init__(
        self, task: Task, params: MaskedParams, rng: np.random.Generator, setup: Setup
    ) -> None:
        self._task = task
        self._params = params
        self._mask = task.traits.mask_token
        self._rng = rng
        self._constrained = setup.matcher is not None
        self._first_stale = -len(task.prompt)  # the slot from which the cache is out of date
        masks = np.full(task.max_tokens, self._mask, np.int32)
        self._sequence = np.concatenate([task.prompt, masks, task.suffix])
        self._slots = Slots(task, self._sequence[len(task.prompt) :][: len(masks)], setup.matcher)
        self._change = adjustment(task, masks, masks[:0])
        # Guidance runs two sequences through one context, so neither can keep its K/V.
        self._caching = params.dual_cache and task.traits.has_cache and not params.guidance_scale
        self.reply = self._slots.reply

    def steps(self) -> Generator[Segment, Output, None]:
        self._slots.advance()  # a grammar may force the start
        for block in blocks(self._params, self._task.max_tokens):
            if self._may_stop():
                return
            yield from self._fill(block)
            self.reply.blocks += 1

    def draft(self) -> Draft:
        return self._slots.draft()

    def junction(self, middle: Ints, hidden: int) -> Segment:
        prompt, shift = self._task.prompt, self._task.traits.shifted
        suffix = self._task.suffix[:_VICINITY].copy()
        suffix[:hidden] = self._mask
        sequence = np.concatenate([prompt, middle, suffix])
        start = len(prompt) - shift if self._caching else 0
        outputs = len(prompt) + len(middle) - shift - start + every_row(len(suffix[:hidden]))
        return Segment(
            tokens=sequence[start:],
            start=start,
            kv_length=len(sequence),
            attention=Attention.BIDIRECTIONAL,
            outputs=outputs,
        )

    def _fill(self, block: Block) -> Generator[Segment, Output, None]:
        params, slots, stale, refresh = self._params, self._slots, None, False
        for step in count():  # only a grammar, by reopening slots, can outlast the block's steps
            masked = slots.open_in(block.start, block.end)
            if not len(masked) or self._may_stop():
                return
            least = quota(params, len(masked), min(step, block.steps - 1), block.steps, self._rng)
            if params.confidence_threshold or params.confidence_factor:
                least = max(least, 1)
            elif not least:
                continue  # the pass would change nothing
            segment = self._segment(block, masked, stale, least, refresh)
            sampled = masked[: len(segment.outputs)]
            picker = self._picker(slots.tokens, sampled)
            output = yield from self._predict(replace(segment, sampling=picker.spec))
            picks = picker.pick(output.samples)
            may_end = not params.end_needs_full_pass or len(segment.tokens) == segment.kv_length
            changed, withheld = self._commit(sampled, picks, output, least, may_end)
            del output  # it may hold whole rows of logits
            # End tokens that were withheld get a full pass, once nothing else moves the block on.
            stalled = len(masked) <= len(slots.open_in(block.start, block.end))
            refresh = withheld and (stalled or step >= block.steps - 1)
            stale = changed if self._caching else None
            self._first_stale = int(changed.min(initial=block.end))

    def _segment(
        self, block: Block, masked: Ints, stale: Ints | None, least: int, refresh: bool
    ) -> Segment:
        """Chooses a step's rows. `stale` are the changed slots, or None with no cached block."""
        params, prompt, shift = self._params, len(self._task.prompt), self._task.traits.shifted
        kv_length, readers = len(self._sequence), masked + (prompt - shift)
        if params.short_tail and not len(self._task.suffix):
            kv_length = min(kv_length, prompt + block.end + params.tail_length)
        if refresh:
            fed = range(kv_length)
        elif stale is not None:
            whole = range(prompt + block.start - shift, prompt + block.end)
            fed = recomputed(params, whole, readers, stale + prompt, least)
        elif self._caching and params.vicinity_refresh:
            fed = range(max(prompt + min(block.start - _VICINITY, self._first_stale), 0), kv_length)
        else:
            fed = range(kv_length)
        outputs = readers[readers < fed.stop] - fed.start
        tokens = self._sequence[fed.start : fed.stop].copy()
        return Segment(
            tokens=tokens,
            start=fed.start,
            kv_length=kv_length,
            attention=Attention.BIDIRECTIONAL,
            outputs=outputs,
        )

    def _predict(self, segment: Segment) -> Generator[Segment, Output, Output]:
        if not (scale := np.float32(self._params.guidance_scale)):
            return (yield segment)
        every, unsampled = every_row(len(segment.outputs)), replace(segment, sampling=None)
        guided = (yield unsampled).logits(every)
        without_prompt = segment.tokens.copy()
        without_prompt[: len(self._task.prompt)] = self._mask
        unguided = (yield replace(unsampled, tokens=without_prompt)).logits
        for start in range(0, len(every), HOST_CHUNK):  # in place, as whole rows are large
            part = guided[start : start + HOST_CHUNK]
            part += scale * (part - unguided(every[start : start + HOST_CHUNK]))
        return host_output(guided, segment.sampling)

    def _commit(
        self, masked: Ints, picks: Picks, output: Output, least: int, may_end: bool
    ) -> tuple[Ints, bool]:
        """Returns the slots that changed, and whether an end token was withheld."""
        slots, before = self._slots, self._slots.tokens.copy()
        chosen = self._chosen(picks, least)
        barred = frozenset() if may_end else self._task.traits.end_tokens
        ends = np.array([token in barred for token in picks.result.drawn.tolist()])
        withheld = bool((chosen & ends).any())
        slots.commit(masked, picks.result, chosen & ~ends)

        def choose(ahead: int, matcher: Matcher) -> tuple[int, TokenLogprobs] | None:
            nonlocal withheld
            for row in np.flatnonzero(masked == len(self.reply.tokens) + ahead).tolist():
                picker = self._picker(before, masked[row : row + 1])
                own = picker.pick(sample(allowed_only(output, row, matcher), picker.spec)).result
                if own.drawn[0] in barred:
                    withheld = True
                    break
                alternatives = self._task.top_logprobs or 0
                return int(own.drawn[0]), TokenLogprobs.of(own, 0, own.confidence[0], alternatives)
            return None

        slots.advance(choose)
        return np.flatnonzero(slots.tokens != before).astype(np.int32), withheld

    def _picker(self, written: Ints, slots: Ints) -> Picker:
        task, change = self._task, self._change
        if task.penalties.follow_the_reply or task.min_tokens:  # or it is the same at every step
            change = adjustment(task, written, slots)
        return Picker(len(slots), self._params, change, task.top_logprobs or 0, self._rng)

    def _chosen(self, picks: Picks, least: int) -> np.ndarray:
        confidence, rank = picks.result.confidence, picks.rank
        chosen = confidence >= (self._params.confidence_threshold or np.inf)
        if factor := self._params.confidence_factor:
            chosen |= _within_factor(confidence, factor)
        if self._constrained:  # each step moves the grammar on
            chosen[0], rank = True, np.concatenate([[np.inf], rank[1:]])
        if chosen.sum() < least:
            chosen[np.argsort(-rank, kind="stable")[:least]] = True
        return chosen

    def _may_stop(self) -> bool:
        return (self._params.early_stop or self._constrained) and self.reply.finish is not None


def _within_factor(confidence: Floats, factor: float) -> np.ndarray:
    """The n surest slots, while the least sure of them has at least 1 - factor / (n + 1)."""
    order = np.argsort(-confidence, kind="stable")
    enough = confidence[order] >= 1 - factor / np.arange(2, len(order) + 2)
    taken = np.empty(len(order), np.bool_)
    taken[order] = np.logical_and.accumulate(enough)
    return taken
