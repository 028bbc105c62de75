"""Warm contexts that are lent out, and fresh ones for the requests that do not fit them."""

from denoised.engine.messages import Load, Start
from denoised.runtime.backend import Backend, Context

_SMALLEST = 8


class ContextPool:
    def __init__(self, backend: Backend, load: Load) -> None:
        self._backend = backend
        self._standing_tokens = load.pool_tokens if load.pool_size else _SMALLEST
        self._fresh: dict[int, int] = {}  # the tokens needed by each job that has a fresh context
        self._resize_scratch()
        self._warm = [backend.new_context(load.pool_tokens) for _ in range(load.pool_size)]
        for context in self._warm or [backend.new_context(_SMALLEST)]:
            backend.warm_up(context, self._standing_tokens)
            if not self._warm:
                context.free()

    def lease(self, start: Start) -> Context:
        if start.slot is not None:
            return self._warm[start.slot]
        self._fresh[start.job] = start.needed_tokens
        try:
            self._resize_scratch()
            return self._backend.new_context(start.context_tokens)
        except BaseException:
            del self._fresh[start.job]
            self._resize_scratch()
            raise

    def release(self, start: Start, context: Context) -> None:
        if start.slot is not None:
            context.clear()
            return
        context.free()
        del self._fresh[start.job]
        self._resize_scratch()

    def _resize_scratch(self) -> None:
        self._backend.reserve(max([self._standing_tokens, *self._fresh.values()]))
