"""How much a request may write, and the context that it gets."""

from dataclasses import dataclass

from denoised.admission.budget import Budget, host_arrays
from denoised.decoding.parameters import Parameters
from denoised.errors import ContextLengthExceeded
from denoised.host.footprint import Bytes
from denoised.steps.arrays import rounded_down, rounded_up


@dataclass(frozen=True, kw_only=True)
class PrefillLimit:
    rows: int
    param: str  # the field that set it


@dataclass(frozen=True, kw_only=True)
class ContextRequest:
    """What a request asks of its context, beyond holding the prompt and the reply."""

    length: int | None = None  # which the request itself names, and must then fit into
    least_reply_room: int = 0  # in a fresh context whose length nobody names
    prefill_limit: PrefillLimit | None = None
    least_charged_tokens: int = 0  # a manual cost per token counts at least this many


@dataclass(frozen=True, kw_only=True)
class Size:
    max_tokens: int
    needed: int  # the tokens that the request can reach
    context_tokens: int
    pooled: bool
    cost: Bytes


@dataclass(frozen=True, kw_only=True)
class Sizer:
    budget: Budget
    model_tokens: int
    model_limit: int | None = None  # the output limit of a request that has none
    one_batch: bool = False  # the back end needs the whole sequence in a single batch

    @property
    def longest(self) -> int:
        """The most that a prompt and its reply may take, memory aside."""
        if self.budget.settings.context_pool_strict:
            return self.budget.pool_tokens
        return self._flag_length or max(self.model_tokens, self.budget.warm_tokens)

    def size(
        self,
        prompt: int,
        limit: int | None,
        parameters: Parameters,
        asked: ContextRequest,
        room: Bytes,
    ) -> Size:
        """`room` is the memory that this request could have if it ran alone."""
        unit = parameters.shape.growth_unit
        warm_tokens = self.budget.warm_tokens
        ceiling = self._ceiling(asked)
        # A context that the request itself names must hold all that the request asks for.
        least = prompt + rounded_up(limit if asked.length and limit else 1, unit)
        if least > ceiling:
            raise _too_long(least, ceiling, is_named=asked.length == ceiling)
        wanted = limit or self.model_limit or self._to_the_end(prompt, unit, asked, ceiling)
        if not asked.length and prompt + rounded_up(wanted, unit) > warm_tokens:
            room = room - self._arrays(parameters, min(wanted, ceiling))
            affordable = max(self.budget.largest_fresh(room, ceiling), warm_tokens)
            if affordable >= least:
                ceiling = min(ceiling, affordable)
        max_tokens = min(wanted, rounded_down(ceiling - prompt, unit))
        needed = prompt + rounded_up(max_tokens, unit)
        self._require_one_batch(needed, asked.prefill_limit)
        context_tokens = asked.length or self._flag_length or needed
        if not (asked.length or self._flag_length or self.model_limit):
            context_tokens = max(needed, min(needed - prompt + asked.least_reply_room, ceiling))
        pooled = max(needed, asked.length or 0) <= warm_tokens
        if pooled:
            cost = self.budget.warm_cost(needed)
        elif self.budget.settings.context_pool_strict:
            raise _too_long(context_tokens, warm_tokens, is_named=False)
        else:
            cost = self.budget.fresh_cost(context_tokens, needed, asked.least_charged_tokens)
        return Size(
            max_tokens=max_tokens,
            needed=needed,
            context_tokens=context_tokens,
            pooled=pooled,
            cost=cost + self._arrays(parameters, max_tokens),
        )

    @property
    def _flag_length(self) -> int | None:
        return self.budget.settings.context_length

    def _ceiling(self, asked: ContextRequest) -> int:
        if asked.length:
            return min(asked.length, max(self.longest, self.model_tokens))
        return self.longest

    def _to_the_end(self, prompt: int, unit: int, asked: ContextRequest, ceiling: int) -> int:
        """Returns the limit that ends with the context: a warm one, unless little of it is left."""
        if asked.length or self._flag_length:
            return ceiling
        left = rounded_down(self.budget.warm_tokens - prompt, unit)
        if left >= max(self.budget.warm_tokens // 4, 1):
            return left
        return rounded_up(max(asked.least_reply_room, 1), unit)

    def _arrays(self, parameters: Parameters, max_tokens: int) -> Bytes:
        """Returns what a request's decoder needs besides a context."""
        footprint = self.budget.footprint
        logits_row = 4 * footprint.vocabulary_size
        size = parameters.array_bytes(max_tokens, logits_row, logits_on_host=self.one_batch)
        if parameters.shape.needs_transposed_table:
            return host_arrays(size) + footprint.transposed_table
        return host_arrays(size)

    def _require_one_batch(self, needed: int, limit: PrefillLimit | None) -> None:
        if self.one_batch and limit and limit.rows < needed:
            raise ContextLengthExceeded(
                f"context_length_exceeded: the llama back end needs all {needed} tokens in one "
                f"batch, so the batch size of {limit.rows} is the maximum context length",
                param=limit.param,
                numbers={"needed_tokens": needed, "context_tokens": limit.rows},
            )


def _too_long(needed: int, context: int, *, is_named: bool) -> ContextLengthExceeded:
    # LangChain looks for the code in the message, and LiteLLM for the words after it.
    advice = "raise n_ctx or lower max_tokens" if is_named else "shorten it"
    return ContextLengthExceeded(
        f"context_length_exceeded: this model's maximum context length is {context} tokens here, "
        f"and the request needs at least {needed}; {advice}",
        param="n_ctx" if is_named else None,
        numbers={"needed_tokens": needed, "context_tokens": context},
    )
