"""One reply in the engine: its context, its decoder, and the rows that it offers next."""

import time
from dataclasses import replace

from denoised.engine.core.prompt_cache import PromptCache, block_names
from denoised.engine.messages import Failed, Progress, Start, StepStats
from denoised.errors import RequestError
from denoised.grammar.matchers import Matchers
from denoised.runtime.backend import Context
from denoised.runtime.kv_cache import KVCache
from denoised.steps import Output, Segment


class Job:
    segment: Segment

    def __init__(
        self, start: Start, context: Context, cache: PromptCache, matchers: Matchers | None
    ) -> None:
        task, cached_tokens = start.task, 0
        self.start = start
        self.context = context
        self.stats = StepStats()
        self._cache = cache
        self._cached: tuple[list[bytes], KVCache] | None = None
        if task.cache_owner is not None and isinstance(context, KVCache):
            began = time.monotonic()
            names = block_names(task.cache_owner, task.prompt, task.method.prefix_unit)
            self._cached = names, context
            cached_tokens = cache.restore(*self._cached)
            self.stats.prefill_seconds = time.monotonic() - began
        self._cached_tokens = cached_tokens
        matcher = matchers.matcher(task.grammar) if matchers and task.grammar else None
        self._decoder = task.method.decoder(task, cached_tokens, matcher)
        self._steps = self._decoder.steps()

    def begin(self, running: int) -> Progress | Failed:
        """A grammar may force the whole reply, so that it ends without a step."""
        try:
            finished = self._advance(None, running)
        except RequestError as error:
            return Failed(self.start.job, error)
        return replace(self._progress(finished), cached_tokens=self._cached_tokens)

    def record(
        self, output: Output, began: float, batch_size: int, running: int
    ) -> Progress | Failed:
        task, is_prefill = self.start.task, self.segment.is_prefill
        if is_prefill and self._cached and self.segment.start < len(task.prompt):
            self._cache.keep(*self._cached, self.segment.kv_length)
        try:
            finished = self._advance(output, running)
        except RequestError as error:
            return Failed(self.start.job, error)
        if is_prefill:
            self.stats.prefill_seconds += time.monotonic() - began
        else:
            self.stats.denoising_seconds += time.monotonic() - began
            self.stats.steps += 1
            self.stats.batch_sizes += batch_size
        return self._progress(finished, drafted=task.drafts and not (is_prefill or finished))

    def _advance(self, output: Output | None, running: int) -> bool:
        """Returns whether the reply is finished."""
        self._decoder.batch_size = 1 if self.start.task.repeatable else running
        try:
            self.segment = next(self._steps) if output is None else self._steps.send(output)
        except StopIteration:
            return True
        return False

    def _progress(self, finished: bool, *, drafted: bool = False) -> Progress:
        reply = self._decoder.reply
        self.stats.blocks, self.stats.retries = reply.blocks, reply.retries
        return Progress(
            self.start.job,
            replace(self.stats),
            *reply.take_new(),
            finish=reply.finish if finished else None,
            draft=self._decoder.draft() if drafted else None,
        )
