"""How much a request may write, and the context that it gets."""

from dataclasses import dataclass
from functools import partial

from denoised.admission.budget import Budget, host_arrays
from denoised.decoding.method import Method
from denoised.errors import ContextLengthExceeded
from denoised.host.footprint import Bytes
from denoised.steps.arrays import rounded_up


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """The sizes that a request asks for. 0 is unset."""

    context: int = 0  # only where the request itself names one, and not a flag
    n_ctx: int = 0
    processing_tokens: int = 0
    n_batch: int = 0
    n_ubatch: int = 0
    headroom: int = -1  # here 0 is a value


@dataclass(frozen=True, kw_only=True)
class Size:
    max_tokens: int
    needed: int
    n_ctx: int
    n_batch: int
    n_ubatch: int
    pooled: bool
    cost: Bytes


@dataclass(frozen=True, kw_only=True)
class Sizer:
    budget: Budget
    model_tokens: int
    one_batch: bool  # the back end needs the whole sequence in a single batch
    pool_only: bool = False
    given_tokens: int = 0  # the context that the flags name

    @property
    def longest(self) -> int:
        """The most that a prompt and its reply may take, memory aside."""
        if self.pool_only:
            return self.budget.pool_tokens
        return self.given_tokens or max(self.model_tokens, self.budget.warm_tokens)

    def size(
        self, prompt: int, limit: int | None, method: Method, asked: Allocation, room: Bytes
    ) -> Size:
        """`room` is the memory that this request could have if it ran alone."""
        unit, explicit = method.growth_unit, asked.context
        ceiling = self._ceiling(asked)
        # A context that the request itself names must hold all that the request asks for.
        least = prompt + rounded_up(limit if explicit and limit else 1, unit)
        if least > ceiling:
            raise _too_long(least, ceiling, asked)
        wanted = limit or method.default_limit or self._to_the_end(prompt, unit, asked, ceiling)
        arrays = partial(self._arrays, method)
        room = room - arrays(min(wanted, ceiling))
        if not explicit and prompt + rounded_up(wanted, unit) > self.budget.warm_tokens:
            affordable = max(self.budget.largest_fresh(room, ceiling), self.budget.warm_tokens)
            ceiling = min(ceiling, affordable) if affordable >= least else ceiling
        max_tokens = min(wanted, (ceiling - prompt) // unit * unit)
        needed = prompt + rounded_up(max_tokens, unit)
        roomy = needed - prompt + asked.headroom if method.default_limit is None else 0
        n_ctx = asked.n_ctx or asked.processing_tokens or max(needed, min(roomy, ceiling))
        n_batch = asked.n_batch or n_ctx
        n_ubatch = asked.n_ubatch or n_batch
        if self.one_batch and (batch := min(n_batch, n_ubatch)) < needed:
            raise ContextLengthExceeded(
                f"context_length_exceeded: the llama back end needs all {needed} tokens in one "
                f"batch, so the batch size of {batch} is the maximum context length",
                param="n_batch" if n_batch == batch else "n_ubatch",
                numbers={"needed_tokens": needed, "context_tokens": batch},
            )
        pooled = max(needed, explicit) <= self.budget.warm_tokens
        if not pooled and self.pool_only:
            raise _too_long(explicit, self.budget.warm_tokens, Allocation())
        fresh = self.budget.fresh_cost(n_ctx, needed, max(n_batch, n_ubatch))
        cost = (self.budget.warm_cost(needed) if pooled else fresh) + arrays(max_tokens)
        return Size(
            max_tokens=max_tokens,
            needed=needed,
            n_ctx=n_ctx,
            n_batch=n_batch,
            n_ubatch=n_ubatch,
            pooled=pooled,
            cost=cost,
        )

    def _arrays(self, method: Method, max_tokens: int) -> Bytes:
        """Returns what its method needs besides a context."""
        footprint = self.budget.footprint
        row = 4 * footprint.vocabulary_size
        arrays = host_arrays(method.array_bytes(max_tokens, row, logits_on_host=self.one_batch))
        return arrays + footprint.transposed_table if method.needs_transposed_table else arrays

    def _ceiling(self, asked: Allocation) -> int:
        if asked.context:
            return min(asked.context, max(self.longest, self.model_tokens))
        return self.longest

    def _to_the_end(self, prompt: int, unit: int, asked: Allocation, ceiling: int) -> int:
        """The limit that ends with the context: a warm one, unless little of that is left."""
        if asked.n_ctx or asked.processing_tokens:
            return ceiling
        left = (self.budget.warm_tokens - prompt) // unit * unit
        if left >= max(self.budget.warm_tokens // 4, 1):
            return left
        return rounded_up(max(asked.headroom, 1), unit)


def _too_long(needed: int, context: int, asked: Allocation) -> ContextLengthExceeded:
    # LangChain looks for the code in the message, and LiteLLM for the words after it.
    named = asked.context == context
    return ContextLengthExceeded(
        f"context_length_exceeded: this model's maximum context length is {context} tokens here, "
        f"and the request needs at least {needed}; "
        + ("raise n_ctx or lower max_tokens" if named else "shorten it"),
        param="n_ctx" if named else None,
        numbers={"needed_tokens": needed, "context_tokens": context},
    )
