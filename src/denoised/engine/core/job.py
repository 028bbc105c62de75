"""One task in the engine: its context, its decoder, and the segment that it wants run next."""

import time
from dataclasses import replace

from denoised.decoding.decoder import Setup, advance
from denoised.decoding.task import reply_task
from denoised.engine.core.cache_key import CacheKey
from denoised.engine.core.prompt_cache import PromptCache
from denoised.engine.decoders import Decoders
from denoised.engine.messages import Progress, Start
from denoised.runtime.backend import Context
from denoised.steps.segment import Output, Segment
from denoised.steps.stats import StepStats


class Job:
    segment: Segment

    def __init__(
        self, start: Start, context: Context, cache: PromptCache, key: CacheKey, stats: StepStats
    ) -> None:
        self.start = start
        self.number = start.job
        self.context = context
        self.layers_done = 0  # of a pass that is cut
        self.is_sound = False  # its last step had finite logits, so its context holds no NaN
        self._prompt = start.task.prompt
        self._generation = reply_task(start.task)
        self._cache = cache
        self._key = key
        self._stats = stats

    def begin(self, decoders: Decoders, setup: Setup) -> Progress:
        """Makes the decoder. If a grammar forces the whole reply, this already finishes it."""
        began = time.monotonic()
        cached_tokens = self._cache.restore(self._key, self.context)
        if self._key.names:
            self._stats.prefill_seconds = time.monotonic() - began
        setup = replace(setup, prefilled=cached_tokens)
        self._decoder = decoders.new(self.start.task, setup, self.start.thinking)
        self._steps = self._decoder.steps()
        progress = self._progress(next(self._steps, None))
        return replace(progress, cached_tokens=cached_tokens)

    def add_time(self, seconds: float) -> None:
        """Counts time for the current segment."""
        if self.segment.is_prefill:
            self._stats.prefill_seconds += seconds
        else:
            self._stats.denoising_seconds += seconds

    def record(self, output: Output, began: float, batch_size: int) -> Progress:
        """Gives the decoder the output of its segment, and takes its next one."""
        done = self.segment
        self.layers_done = 0
        if done.is_prefill and done.start < len(self._prompt):
            self._cache.keep(self._key, self.context, self._prompt.tokens[: done.kv_length])
        following = advance(self._steps, output)
        self.is_sound = not done.is_prefill
        self.add_time(time.monotonic() - began)
        if done.is_prefill:
            return self._progress(following)
        self._stats.steps += 1
        self._stats.batch_sizes += batch_size
        self._stats.positions = max(self._stats.positions, self._reach(done))
        progress = self._progress(following)
        if following and self._generation and self._generation.previews:
            progress = replace(progress, preview=self._decoder.preview())
        return progress

    def _reach(self, step: Segment) -> int:
        """Returns how many positions of the reply are written, or were predicted by this step."""
        if not self._generation:
            return 0
        last = step.start + int(step.outputs.max()) + self._generation.traits.shift
        return max(last + 1 - len(self._prompt), len(self._decoder.reply.tokens))

    def _progress(self, following: Segment | None) -> Progress:
        reply = self._decoder.reply
        if following:
            self.segment = self._prompt.with_media(following)
        return Progress(
            job=self.number,
            stats=replace(self._stats, blocks=reply.blocks, retries=reply.retries),
            tokens=reply.take_new(),
            scores=reply.take_scores(),
            finish=None if following else reply.finish,
            end=None if following else reply.end,
        )
