"""Warm contexts that are lent out, and fresh ones for the requests that do not fit them."""

from contextlib import ExitStack

from denoised.engine.messages import Load, Start
from denoised.errors import OutOfMemory
from denoised.footprint import MIB
from denoised.runtime.backend import Backend, Context

_SMALLEST = 8


class ContextPool:
    def __init__(self, backend: Backend, load: Load) -> None:
        self._backend = backend
        self._load = load
        self._standing_tokens = load.pool_tokens if load.pool_size else _SMALLEST
        self._fresh: dict[int, int] = {}  # the tokens needed by each job that has a fresh context
        self._resize_compute_buffer()
        self._warm = [backend.new_context(load.pool_tokens) for _ in range(load.pool_size)]
        for context in self._warm or [backend.new_context(_SMALLEST)]:
            backend.warm_up(context, self._standing_tokens)
            if not self._warm:
                context.free()

    def lease(self, start: Start) -> Context:
        if start.warm_context is not None:
            return self._warm[start.warm_context]
        self._fresh[start.job] = start.needed_tokens
        with ExitStack() as undo:
            undo.callback(self._forget, start.job)
            self._resize_compute_buffer()
            context = self._backend.new_context(start.context_tokens)
            undo.callback(context.free)
            self._check_margin()
            undo.pop_all()
        return context

    def release(self, start: Start, context: Context, *, finished: bool) -> None:
        if start.warm_context is None:
            context.free()
            self._forget(start.job)
        elif self._load.clear or not finished:  # a failed job can leave NaN, which no mask hides
            context.clear()

    def _forget(self, job: int) -> None:
        del self._fresh[job]
        self._resize_compute_buffer()

    def _check_margin(self) -> None:
        for gpu in self._backend.placement.readings():
            if gpu.free < self._load.least_free:
                raise OutOfMemory(
                    f"the context would leave {gpu.name} with only {gpu.free // MIB} MiB free",
                    numbers={"free_bytes": gpu.free, "least_free_bytes": self._load.least_free},
                    retry_after=5,
                )

    def _resize_compute_buffer(self) -> None:
        self._backend.reserve(max([self._standing_tokens, *self._fresh.values()]))
