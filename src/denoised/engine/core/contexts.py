"""Gives jobs their contexts: at the start, when they grow, and after they were evicted."""

import time
from functools import partial

from denoised.engine.core.job import Job
from denoised.engine.core.pool import ContextPool, Lease
from denoised.engine.core.prompt_cache import PromptCache
from denoised.engine.messages import Load
from denoised.runtime.backend import Backend
from denoised.runtime.kv_cache import KVCache
from denoised.steps.segment import Segment


class JobContexts:
    def __init__(self, backend: Backend, load: Load) -> None:
        self.pool = ContextPool(backend, load)
        self.cache = PromptCache(reports_changes=load.cache_events)

    def provide(self, job: Job) -> None:
        """Gives the job the context of its latest grant, with a copy of the old one if it may."""
        began = time.monotonic()
        self.cache.limit_to(job.grant.cache_room)
        if job.lease and job.lease.serves(job.grant):
            self.pool.extend(job.lease, job.grant)
        elif job.lease and job.grant.may_copy and self.tokens_to_copy(job):
            self._move(job, job.lease)
        else:
            self.take_away(job)
            job.lease = self._lease(job)
        job.stats.context_seconds += time.monotonic() - began

    def tokens_to_copy(self, job: Job) -> int:
        """Returns how many positions a larger context would take from the job's present one."""
        if not job.is_ready or job.is_rebuilding:
            return 0
        return job.history.copied_before(job.next_own)

    def restore(self, job: Job) -> int:
        """Fills a new context from the prompt cache, and returns how many tokens it then holds."""
        assert job.lease
        began = time.monotonic()
        key = job.key
        if job.has_begun:  # a longer prefix would overwrite what the sliding layers need
            key = key.up_to(job.history.prefilled_before(job.next_own))
        tokens = self.cache.restore(key, job.lease.context)
        if key.names:
            job.stats.prefill_seconds += time.monotonic() - began
        return tokens

    def keep(self, job: Job, done: Segment) -> None:
        """Offers the prompt cache what a step has prefilled."""
        prompt = job.task.prompt
        if job.lease and done.is_prefill and done.start < len(prompt):
            self.cache.keep(job.key, job.lease.context, prompt.tokens[: done.kv_length])

    def take_away(self, job: Job, *, finished: bool = False, failed: bool = False) -> None:
        if job.lease:
            is_sound = finished or (job.is_sound and not failed)
            self._release(job.lease, is_sound=is_sound, finished=finished)
        job.lose_context()

    def _lease(self, job: Job) -> Lease:
        transposes = job.task.parameters.shape.needs_transposed_table
        return self.pool.lease(
            job.grant, partial(self.cache.choose, job.key), transposes=transposes
        )

    def _move(self, job: Job, old: Lease) -> None:
        new = job.lease = self._lease(job)
        assert isinstance(old.context, KVCache) and isinstance(new.context, KVCache)
        self.cache.move(old.context, new.context)
        new.context.copy_from(old.context, self.tokens_to_copy(job))
        self._release(old, is_sound=job.is_sound, finished=False)

    def _release(self, lease: Lease, *, is_sound: bool, finished: bool) -> None:
        stays = is_sound and lease.grant.warm
        if is_sound and not stays:
            self.cache.finish_copies(lease.context)
        is_cached = self.cache.leave(lease.context, stays=stays)
        self.pool.release(lease, finished=finished, cached=is_cached)
