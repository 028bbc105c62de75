"""Warm contexts that are lent out, and fresh ones for the requests that get none of those."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from denoised.engine.messages import Grant, Load
from denoised.errors import OutOfMemory
from denoised.host.footprint import MIB
from denoised.runtime.backend import Backend, Context

_SMALLEST = 8


@dataclass(eq=False, kw_only=True)
class Lease:
    context: Context
    grant: Grant
    transposes: bool  # its job needs the transposed embedding table

    def serves(self, grant: Grant) -> bool:
        """Whether a job with this new grant can stay in its context."""
        if grant.warm or self.grant.warm:
            return grant.warm == self.grant.warm
        return grant.context_tokens == self.grant.context_tokens


class ContextPool:
    def __init__(self, backend: Backend, load: Load) -> None:
        self._backend = backend
        self._load = load
        self._standing_tokens = load.pool_tokens if load.pool_size else _SMALLEST
        self._leases: list[Lease] = []
        self._fit_shared_memory()
        self._warm = list(backend.new_contexts(load.pool_size, load.pool_tokens))
        for context in self._warm:
            backend.warm_up(context, self._standing_tokens)
        if not self._warm:
            (context,) = backend.new_contexts(1, _SMALLEST)
            backend.warm_up(context, _SMALLEST)
            context.free()

    def lease(
        self, grant: Grant, choose: Callable[[list[Context]], Context], *, transposes: bool
    ) -> Lease:
        """`choose` picks one of the free warm contexts."""
        with ExitStack() as undo:
            if grant.warm:
                # Low slots come first, so that a step's requests are in few of them.
                taken = [lease.context for lease in self._leases]
                context = choose([context for context in self._warm if context not in taken])
            else:
                (context,) = self._backend.new_contexts(1, grant.context_tokens)
            lease = Lease(context=context, grant=grant, transposes=transposes)
            self._leases.append(lease)
            undo.callback(self.release, lease, finished=True, cached=True)
            self.extend(lease, grant)
            undo.pop_all()
        return lease

    def extend(self, lease: Lease, grant: Grant) -> None:
        """Lets a job's steps reach further into the context that it has."""
        lease.grant = grant
        self._fit_shared_memory()
        if not grant.warm:
            self._check_margin()

    def slot_of(self, context: Context) -> int | None:
        return self._warm.index(context) if context in self._warm else None

    def release(self, lease: Lease, *, finished: bool, cached: bool) -> None:
        self._leases.remove(lease)
        if not lease.grant.warm:
            lease.context.free()
        elif not cached and (self._load.clear or not finished):
            lease.context.clear()  # a failed job can leave NaN, which no mask hides
        self._fit_shared_memory()

    def _check_margin(self) -> None:
        for gpu in self._backend.placement.readings():
            if gpu.free < self._load.least_free:
                raise OutOfMemory(
                    f"the context would leave {gpu.name} with only {gpu.free // MIB} MiB free",
                    numbers={"free_bytes": gpu.free, "least_free_bytes": self._load.least_free},
                    retry_after=5,
                )

    def _fit_shared_memory(self) -> None:
        """Sizes the compute buffer and the transposed table for the leases that there are now."""
        lengths = [lease.grant.needed_tokens for lease in self._leases if not lease.grant.warm]
        self._backend.reserve(max([self._standing_tokens, *lengths]))
        self._backend.keep_transposed(any(lease.transposes for lease in self._leases))
