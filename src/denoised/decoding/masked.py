"""Masked diffusion: the reply starts as mask tokens, and each step commits some for good."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np

from denoised.decoding.penalties import adjustment
from denoised.decoding.picking import Picks, pick
from denoised.decoding.reply import Odds, Reply
from denoised.decoding.schedule import Block, blocks, quota
from denoised.decoding.task import MaskedSampler, Task
from denoised.decoding.window import for_company, window
from denoised.steps import Attention, Floats, HostOutput, Ints, Output, Rows

_VICINITY = 16


class MaskedDecoder:
    def __init__(self, task: Task, sampler: MaskedSampler, rng: np.random.Generator) -> None:
        self.reply = Reply(task)
        self._task = task
        self._sampler = sampler
        self._mask = task.traits.mask_token
        self._rng = rng
        self.company = 1
        self._first_stale = 0
        masks = np.full(task.max_tokens, self._mask, np.int32)
        self._sequence = np.concatenate([task.prompt, masks])
        self._slots = self._sequence[len(task.prompt) :]
        self._change = adjustment(task, self._slots)
        # Guidance runs two sequences through one context, so neither can keep its K/V.
        self._caching = sampler.dual_cache and task.traits.has_cache and not sampler.guidance_scale

    def steps(self) -> Generator[Rows, Output, None]:
        usual = self._sampler
        for block in blocks(usual, len(self._slots)):
            self._sampler = for_company(usual, self.company)  # a tail must not grow in mid-block
            yield from self._fill(block)
            self.reply.blocks += 1
            if self._may_stop():
                return

    def _fill(self, block: Block) -> Generator[Rows, Output, None]:
        sampler, stale = self._sampler, None
        for step in range(block.steps):
            in_block = self._slots[block.start : block.end]
            masked = (block.start + np.flatnonzero(in_block == self._mask)).astype(np.int32)
            if not len(masked) or self._may_stop():
                return
            least = quota(sampler, len(masked), step, block.steps, self._rng)
            if sampler.confidence_threshold or sampler.confidence_factor:
                least = max(least, 1)
            elif not least:
                continue  # the pass would change nothing
            rows = self._rows(block, masked, stale, least)
            output = yield from self._predict(rows)
            if self._task.penalties.follow_the_reply:
                self._change = adjustment(self._task, self._slots)
            alternatives = self._task.top_logprobs or 0
            picks = pick(output, len(rows.outputs), sampler, self._change, alternatives, self._rng)
            committed = self._commit(masked[: len(rows.outputs)], picks, least)
            stale = committed if self._caching else None
            self._first_stale = int(committed.min(initial=block.end))

    def _rows(self, block: Block, masked: Ints, stale: Ints | None, least: int) -> Rows:
        """`stale` are the slots that changed since the cache was written, if this block did so."""
        sampler, prompt, shift = self._sampler, len(self._task.prompt), self._task.traits.shifted
        visible, readers = len(self._sequence), masked + (prompt - shift)
        if sampler.short_tail:
            visible = min(visible, prompt + block.end + sampler.tail_length)
        if stale is not None:
            whole = range(prompt + block.start - shift, prompt + block.end)
            fed = window(sampler, whole, readers, stale + prompt, least, self.company)
        elif self._caching and sampler.vicinity_refresh and block.start:
            fed = range(max(prompt + min(block.start - _VICINITY, self._first_stale), 0), visible)
        else:
            fed = range(visible)
        outputs = readers[readers < fed.stop] - fed.start
        tokens = self._sequence[fed.start : fed.stop].copy()
        return Rows(tokens, fed.start, visible, Attention.TWO_WAY, outputs)

    def _predict(self, rows: Rows) -> Generator[Rows, Output, Output]:
        output = yield rows
        if not self._sampler.guidance_scale:
            return output
        every = np.arange(len(rows.outputs), dtype=np.int32)
        guided = output.logits(every)
        without_prompt = rows.tokens.copy()
        without_prompt[: len(self._task.prompt)] = self._mask
        unguided = (yield replace(rows, tokens=without_prompt)).logits(every)
        return HostOutput(guided + np.float32(self._sampler.guidance_scale) * (guided - unguided))

    def _commit(self, masked: Ints, picks: Picks, least: int) -> Ints:
        summary = picks.summary
        chosen = summary.confidence >= (self._sampler.confidence_threshold or np.inf)
        if factor := self._sampler.confidence_factor:
            chosen |= _within_factor(summary.confidence, factor)
        if chosen.sum() < least:
            chosen[np.argsort(-picks.rank, kind="stable")[:least]] = True
        self._slots[masked[chosen]] = summary.drawn[chosen]
        if (count := self._task.top_logprobs) is not None:
            for row in np.flatnonzero(chosen).tolist():
                self.reply.odds[masked[row]] = Odds.of(summary, row, summary.confidence[row], count)
        ahead = self._slots[len(self.reply.tokens) :]
        still_masked = np.flatnonzero(ahead == self._mask)
        self.reply.extend(ahead[: still_masked[0]] if len(still_masked) else ahead)
        committed: Ints = masked[chosen]
        return committed

    def _may_stop(self) -> bool:
        return self._sampler.early_stop and self.reply.finish is not None


def _within_factor(confidence: Floats, factor: float) -> np.ndarray:
    """The n surest slots, while the least sure of them has at least 1 - factor / (n + 1)."""
    order = np.argsort(-confidence, kind="stable")
    enough = confidence[order] >= 1 - factor / np.arange(2, len(order) + 2)
    taken = np.empty(len(order), np.bool_)
    taken[order] = np.logical_and.accumulate(enough)
    return taken
