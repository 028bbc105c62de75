"""One reply in the engine: its context, its decoder, and the rows that it offers next."""

import time
from dataclasses import replace

from denoised.decoding.decoder import decoder_for
from denoised.engine.messages import Effort, Progress, Start
from denoised.engine.prompt_cache import PromptCache, block_names
from denoised.runtime.backend import Context
from denoised.runtime.kv_cache import KVCache
from denoised.steps import Attention, Output, Rows


class Job:
    def __init__(self, start: Start, context: Context, cache: PromptCache, running: int) -> None:
        task = start.task
        self.start = start
        self.context = context
        self.effort = Effort()
        self.cached_tokens = 0
        self._cache = cache
        self._cached: tuple[list[bytes], KVCache] | None = None
        if task.cache_owner is not None and isinstance(context, KVCache):
            began = time.monotonic()
            self._cached = block_names(task.cache_owner, task.prompt), context
            self.cached_tokens = cache.restore(*self._cached)
            self.effort.encoding_seconds = time.monotonic() - began
        self._decoder = decoder_for(task, self.cached_tokens)
        self._tell_of_load(running)
        self._steps = self._decoder.steps()
        self.rows: Rows = next(self._steps)

    def record(self, output: Output, began: float, batch_size: int, running: int) -> Progress:
        task, reply, finish = self.start.task, self._decoder.reply, None
        encoding = self.rows.attention is Attention.CAUSAL
        if encoding and self._cached and self.rows.start < len(task.prompt):
            self._cache.keep(*self._cached, self.rows.visible)
        self._tell_of_load(running)
        try:
            self.rows = self._steps.send(output)
        except StopIteration:
            finish = reply.finish
        if encoding:
            self.effort.encoding_seconds += time.monotonic() - began
        else:
            self.effort.denoising_seconds += time.monotonic() - began
            self.effort.steps += 1
            self.effort.batch_sizes += batch_size
        self.effort.blocks = reply.blocks
        return Progress(self.start.job, replace(self.effort), *reply.take_new(), finish)

    def _tell_of_load(self, running: int) -> None:
        self._decoder.company = 1 if self.start.task.repeatable else running
