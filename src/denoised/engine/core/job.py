"""One reply in the engine: its context, its decoder, and the segment that it wants run next."""

import time
from dataclasses import replace
from functools import partial

from denoised.decoding.method import Setup, advance
from denoised.engine.core.prompt_cache import PromptCache
from denoised.engine.decoders import Decoders
from denoised.engine.messages import Progress, Start
from denoised.runtime.backend import Context
from denoised.steps.segment import Output, Segment
from denoised.steps.stats import StepStats


class Job:
    segment: Segment

    def __init__(
        self, start: Start, context: Context, cache: PromptCache, stats: StepStats
    ) -> None:
        self.start, self.context = start, context
        self._cache, self._stats = cache, stats
        self.layers_done = 0  # of a pass that is cut
        self.is_sound = False  # its last step had finite logits, so its context holds no NaN

    def begin(self, names: list[bytes], decoders: Decoders | None, setup: Setup) -> Progress:
        """Makes the decoder. If a grammar forces the whole reply, this already finishes it."""
        task, began, self._names = self.start.task, time.monotonic(), names
        cached_tokens = self._cache.restore(names, self.context)
        cached_tokens -= cached_tokens % (task.method.prefix_unit or 1)
        self._stats.prefill_seconds = time.monotonic() - began if names else 0.0
        setup = replace(setup, prefilled=cached_tokens)
        self._decoder = (
            decoders.new(task, setup, self.start.thinking)
            if decoders
            else task.method.decoder(task, setup)
        )
        self._steps = self._decoder.steps()
        return replace(self._progress(next(self._steps, None)), cached_tokens=cached_tokens)

    def spent(self, seconds: float) -> None:
        """Counts time for the current segment."""
        if self.segment.is_prefill:
            self._stats.prefill_seconds += seconds
        else:
            self._stats.denoising_seconds += seconds

    def record(self, output: Output, began: float, batch_size: int) -> Progress:
        task, done, stats = self.start.task, self.segment, self._stats
        self.layers_done = 0
        if done.is_prefill and done.start < len(task.prompt):
            self._cache.keep(self._names, self.context, task.prompt[: done.kv_length])
        following = advance(self._steps, output)
        self.is_sound = not done.is_prefill
        self.spent(time.monotonic() - began)
        if not done.is_prefill:
            stats.steps += 1
            stats.batch_sizes += batch_size
            stats.positions = max(stats.positions, self._reach(done))
        return self._progress(following, with_draft=task.drafts and not done.is_prefill)

    def _reach(self, step: Segment) -> int:
        """How many positions of the reply are written, or were predicted by this step."""
        task = self.start.task
        if not task.max_tokens:
            return 0
        last = step.start + int(step.outputs.max()) + int(task.traits.shifted)
        return max(last + 1 - len(task.prompt), len(self._decoder.reply.tokens))

    def _progress(self, following: Segment | None, *, with_draft: bool = False) -> Progress:
        reply = self._decoder.reply
        stats = replace(self._stats, blocks=reply.blocks, retries=reply.retries)
        news = partial(
            Progress,
            job=self.start.job,
            stats=stats,
            tokens=reply.take_new(),
            scores=reply.take_scores(),
        )
        if not following:
            return news(finish=reply.finish, end=reply.end)
        self.segment = following
        return news(draft=self._decoder.draft() if with_draft else None)
