"""Warm contexts that are lent out, and fresh ones for the requests that do not fit them."""

from collections.abc import Callable
from contextlib import ExitStack

from denoised.engine.messages import Load, Start
from denoised.errors import OutOfMemory
from denoised.host.footprint import MIB
from denoised.runtime.backend import Backend, Context

_SMALLEST = 8


class ContextPool:
    def __init__(self, backend: Backend, load: Load) -> None:
        self._backend = backend
        self._load = load
        self._standing_tokens = load.pool_tokens if load.pool_size else _SMALLEST
        self._fresh: dict[int, int] = {}  # the tokens needed by each job that has a fresh context
        self._transposing: set[int] = set()  # the jobs that need the transposed table
        self._resize_compute_buffer()
        self._warm = list(backend.new_contexts(load.pool_size, load.pool_tokens))
        self._free = list(self._warm)
        for context in self._warm:
            backend.warm_up(context, self._standing_tokens)
        if not self._warm:
            (context,) = backend.new_contexts(1, _SMALLEST)
            backend.warm_up(context, _SMALLEST)
            context.free()

    def lease(self, start: Start, choose: Callable[[list[Context]], Context]) -> Context:
        """`choose` picks one of the free warm contexts."""
        with ExitStack() as undo:
            undo.callback(self._forget, start.job)
            if start.task.parameters.shape.needs_transposed_table:
                self._transposing.add(start.job)
                self._backend.keep_transposed(True)
            if start.warm:
                # Low slots come first, so that a step's requests are in few of them.
                context = choose([context for context in self._warm if context in self._free])
                self._free.remove(context)
            else:
                self._fresh[start.job] = start.needed_tokens
                self._resize_compute_buffer()
                (context,) = self._backend.new_contexts(1, start.context_tokens)
                undo.callback(context.free)
                self._check_margin()
            undo.pop_all()
        return context

    def slot_of(self, context: Context) -> int | None:
        return self._warm.index(context) if context in self._warm else None

    def release(self, start: Start, context: Context, *, finished: bool, cached: bool) -> None:
        if start.warm:
            self._free.append(context)
            # A failed job can leave NaN, which no mask hides.
            if not cached and (self._load.clear or not finished):
                context.clear()
        else:
            context.free()
        self._forget(start.job)

    def _forget(self, job: int) -> None:
        self._fresh.pop(job, None)
        self._transposing.discard(job)
        if not self._transposing:
            self._backend.keep_transposed(False)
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
