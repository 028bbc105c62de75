"""How much a request may write, and the contexts that it needs as its reply grows."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from denoised.admission.budget import Budget, host_arrays
from denoised.admission.tickets import Need
from denoised.decoding.parameters import Parameters, scheduled_length
from denoised.errors import ContextLengthExceeded
from denoised.host.footprint import Bytes, fits_in
from denoised.steps.arrays import rounded_down, rounded_up

# A context grows by a share of its length, so that all copies together cost little.
_GROWTH_SHARE = 0.25
_LEAST_GROWTH = 1024
_LEAST_ROOM = 256  # for the reply, when a request starts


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
    """A request's lengths in tokens, and its cost at each of them."""

    max_tokens: int
    is_open_ended: bool  # only the context or the model limits the reply
    first: int  # the length that it is admitted for
    last: int  # the length that it can reach
    least_context: int  # of a fresh context
    longest_warm: int  # the length up to which it may use a warm context
    budget: Budget = field(repr=False)
    least_charged_tokens: int = 0
    arrays: Bytes = field(default_factory=Bytes)  # what it needs besides a context
    index_bytes: int = 0  # and for each token, on the host

    def context_tokens(self, length: int) -> int:
        return max(self.least_context, length)

    def need(self, length: int) -> Need:
        arrays = self.arrays + host_arrays(self.index_bytes * length)
        warm = None
        if length <= self.longest_warm:
            warm = self.budget.warm_cost(length) + arrays
        if self.budget.settings.context_pool_strict:
            return Need(warm=warm)
        fresh = self.budget.fresh_cost(
            self.context_tokens(length), length, self.least_charged_tokens
        )
        return Need(warm=warm, fresh=fresh + arrays)

    def grown(self, length: int, wanted: int) -> int:
        """Returns the length that follows this one, when a step needs `wanted` tokens."""
        grown = max(length + max(int(_GROWTH_SHARE * length), _LEAST_GROWTH), wanted)
        for room in self.longest_warm, self.least_context:
            if wanted <= room:  # it moves to another context no sooner than it must
                grown = min(grown, room)
        return min(grown, self.last)

    def ends_within(self, room: Bytes) -> bool:
        return fits_in(self.need(self.last).least, room)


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
        return self.budget.settings.context_length or max(
            self.model_tokens, self.budget.warm_tokens
        )

    def size(
        self,
        prompt: int,
        limit: int | None,
        parameters: Parameters,
        asked: ContextRequest,
        room: Bytes,
        given: Bytes | None = None,
    ) -> Size:
        """`room` is the memory that this request could have if it ran alone. `given` is what its
        images and its prediction take.

        The limit is lowered to what fits that, so that the request can always run to its end.
        """
        unit = parameters.shape.growth_unit
        ceiling = self._ceiling(prompt, limit, unit, asked)
        # A context that the request itself names must hold all that the request asks for.
        fewest = limit if asked.length and limit else 1
        least = prompt + rounded_up(fewest, unit)
        if least > ceiling:
            raise _too_long(least, ceiling, is_named=asked.length == ceiling)
        if self.budget.settings.context_pool_strict and (asked.length or 0) > self.longest:
            raise _too_long(asked.length or 0, self.longest, is_named=False)
        most = min(limit or self.model_limit or ceiling, rounded_down(ceiling - prompt, unit))

        def size_for(max_tokens: int) -> Size:
            is_open_ended = limit is None or max_tokens < limit
            size = self._size(prompt, max_tokens, parameters, asked, is_open_ended=is_open_ended)
            return replace(size, arrays=size.arrays + given) if given else size

        # Where other programs leave too little now, the request waits for them instead.
        limits = range(rounded_up(fewest, unit), most, unit)
        for memory in room, self.budget.for_requests:
            if size := _largest_that_fits(size_for, limits, most, memory):
                return self._with_headroom(size, prompt, parameters, asked, memory)
        hopeless = size_for(fewest)
        return replace(hopeless, first=hopeless.last)  # which the gate refuses

    def fits(
        self, prompt: int, limit: int, parameters: Parameters, asked: ContextRequest, room: Bytes
    ) -> bool:
        """Says whether such a request could run with the whole of its limit."""
        try:
            size = self.size(prompt, limit, parameters, asked, room)
        except ContextLengthExceeded:
            return False
        return size.max_tokens == limit and size.ends_within(room)

    def _size(
        self,
        prompt: int,
        max_tokens: int,
        parameters: Parameters,
        asked: ContextRequest,
        *,
        is_open_ended: bool,
    ) -> Size:
        shape = parameters.shape
        whole_reply = rounded_up(max_tokens, shape.growth_unit)
        scheduled = scheduled_length(max_tokens, is_open_ended=is_open_ended)
        reach = max(parameters.first_reach(scheduled), _LEAST_ROOM)
        least_room = min(whole_reply, rounded_up(reach, shape.growth_unit))
        headroom = asked.least_reply_room if shape.has_prefill else 0
        first = prompt + max(least_room, min(whole_reply, headroom))
        context = asked.length or self.budget.settings.context_length or first
        longest_warm = self.budget.warm_tokens
        if (asked.length or 0) > longest_warm:
            longest_warm = 0
        if prompt + least_room <= longest_warm:
            first = min(first, longest_warm)
        return Size(
            max_tokens=max_tokens,
            is_open_ended=is_open_ended,
            first=first,
            last=prompt + whole_reply,
            least_context=context,
            longest_warm=longest_warm,
            budget=self.budget,
            least_charged_tokens=asked.least_charged_tokens,
            arrays=self._arrays(parameters, scheduled),
            index_bytes=parameters.index_bytes,
        )

    def _with_headroom(
        self, size: Size, prompt: int, parameters: Parameters, asked: ContextRequest, room: Bytes
    ) -> Size:
        """Gives a short reply's fresh context the headroom too, as llama-diffusion-http does."""
        is_fixed = asked.length or self.budget.settings.context_length
        if is_fixed or size.first < size.last or not parameters.shape.has_prefill:
            return size
        length = min(size.last - prompt + asked.least_reply_room, self.longest)
        roomy = replace(size, least_context=max(size.least_context, length))
        fresh = roomy.need(roomy.last).fresh
        return roomy if fresh is None or fits_in(fresh, room) else size

    def _ceiling(self, prompt: int, limit: int | None, unit: int, asked: ContextRequest) -> int:
        ceiling = self.longest
        if asked.length:
            ceiling = min(asked.length, max(self.longest, self.model_tokens))
        batch = asked.prefill_limit
        if not (self.one_batch and batch):
            return ceiling
        needed = min(prompt + rounded_up(limit or 1, unit), ceiling)
        if batch.rows < needed:
            raise ContextLengthExceeded(
                f"context_length_exceeded: the llama back end needs all {needed} tokens in one "
                f"batch, so the batch size of {batch.rows} is the maximum context length",
                param=batch.param,
                numbers={"needed_tokens": needed, "context_tokens": batch.rows},
            )
        return min(ceiling, batch.rows)

    def _arrays(self, parameters: Parameters, max_tokens: int) -> Bytes:
        """Returns what a request's decoder needs besides a context."""
        footprint = self.budget.footprint
        logits_row = 4 * footprint.vocabulary_size
        size = parameters.array_bytes(max_tokens, logits_row, logits_on_host=self.one_batch)
        if parameters.shape.needs_transposed_table:
            return host_arrays(size) + footprint.transposed_table
        return host_arrays(size)


def _largest_that_fits(
    size_for: Callable[[int], Size], lower_limits: range, limit: int, room: Bytes
) -> Size | None:
    if (whole := size_for(limit)).ends_within(room):
        return whole
    count = bisect_left(lower_limits, True, key=lambda lower: not size_for(lower).ends_within(room))
    return size_for(lower_limits[count - 1]) if count else None


def _too_long(needed: int, context: int, *, is_named: bool) -> ContextLengthExceeded:
    # LangChain looks for the code in the message, and LiteLLM for the words after it.
    advice = "raise n_ctx or lower max_tokens" if is_named else "shorten it"
    return ContextLengthExceeded(
        f"context_length_exceeded: this model's maximum context length is {context} tokens here, "
        f"and the request needs at least {needed}; {advice}",
        param="n_ctx" if is_named else None,
        numbers={"needed_tokens": needed, "context_tokens": context},
    )
