"""The arithmetic of memory: what the model and the pool take, and what a request costs."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from denoised.admission.books import Reading, Rules
from denoised.admission.room import CONCURRENCY, MEMORY_LIMITS, WARM_CONTEXTS, Room
from denoised.admission.tickets import Obstacle
from denoised.errors import StartupError
from denoised.host.footprint import (
    HOST,
    MIB,
    Bytes,
    Fit,
    Footprint,
    GpuReading,
    Lengths,
    fits_in,
    times,
)
from denoised.settings import Settings
from denoised.settings.admission import LARGEST_POOL, USUAL_POOL_SIZE
from denoised.steps.arrays import ROW_MULTIPLE

# The short request that `/memory` and `denoised plan` count in.
_SHORT_REPLY_TOKENS = 256
_SHORT_REQUEST_TOKENS = 512  # with its prompt

_INDEX_BYTES_A_TOKEN = 900  # of the vocabulary, in the engine's tokeniser and grammar index
_SMALL_ARRAYS = 4 * MIB  # a context's own overhead covers this much of each kind


@dataclass(frozen=True, kw_only=True)
class Budget:
    settings: Settings
    footprint: Footprint
    totals: Bytes  # what each device in use has
    pool_size: int = 0
    pool_tokens: int = 0
    unreported: Bytes = field(default_factory=Bytes)

    @cached_property
    def primary(self) -> list[str]:
        """The devices that the memory flags and the flat keys of /memory speak of."""
        gpus = sorted(self.totals.keys() - {HOST}, key=lambda name: (-self.totals[name], name))
        if not gpus:
            return [HOST]
        return gpus if self.settings.gpu_memory_policy == "sum" else gpus[:1]

    def of_primary(self, sizes: Mapping[str, int]) -> int:
        return sum(sizes.get(name, 0) for name in self.primary)

    @cached_property
    def limits(self) -> Bytes:
        given = self._instead(self.totals, (self.settings.memory_limit_mb * MIB) or None)
        return given & self.totals

    @property
    def warm_tokens(self) -> int:
        """The most that a warm context holds, or 0 without a pool."""
        return self.pool_tokens if self.pool_size else 0

    @property
    def margin(self) -> int:
        return self.settings.memory_safety_margin_mb * MIB

    @cached_property
    def model(self) -> Bytes:
        given = (self.settings.model_memory_mb * MIB) or None
        return self._instead(self.footprint.weights + self.unreported, given)

    @cached_property
    def base(self) -> Bytes:
        """What any request costs, beyond its context."""
        return self._instead(Bytes(), self.settings.request_base_memory_mb * MIB)

    @cached_property
    def pool(self) -> Bytes:
        charged = max(self.pool_tokens, self.settings.pool_charged_tokens)
        computed = self.footprint.pool(self.pool_size, self.pool_tokens)
        return self._per_token(computed, self.pool_size * charged) + times(
            self.base, self.pool_size
        )

    @cached_property
    def contexts(self) -> Bytes:
        """The pool without the compute buffer that all requests share."""
        return self.pool - self.footprint.standing_compute_buffer(self.pool_size, self.pool_tokens)

    @cached_property
    def grammar_index(self) -> Bytes:
        """The vocabulary's index for grammars. A manual size of the model includes it."""
        computed = Bytes({HOST: _INDEX_BYTES_A_TOKEN * self.footprint.vocabulary_size})
        return self._instead(computed, 0 if self.settings.model_memory_mb else None)

    @cached_property
    def loaded(self) -> Bytes:
        return self.model + self.pool + self.grammar_index + self.footprint.images.total

    @cached_property
    def standing(self) -> Bytes:
        """What an idle server takes, with its margin."""
        return self.loaded + Bytes(dict.fromkeys(self.totals, self.margin))

    @cached_property
    def for_requests(self) -> Bytes:
        return self.limits - self.standing

    def fresh_cost(self, context: int, needed: int, least_charged: int = 0) -> Bytes:
        """Returns the cost of a new context, of which a request uses `needed` tokens."""
        standing = self.footprint.standing_compute_buffer(self.pool_size, self.pool_tokens)
        growth = self.footprint.compute_buffer.at(needed) - standing
        computed = self.footprint.context.at(context) + growth + self._paused_pass(needed)
        return self._per_token(computed, max(context, least_charged)) + self.base

    def warm_cost(self, needed: int) -> Bytes:
        return self._per_token(self._paused_pass(needed), 0) + self.base

    def _paused_pass(self, tokens: int) -> Bytes:
        return host_arrays(tokens * self.footprint.paused_row)

    def largest_fresh(self, room: Bytes, longest: int) -> int:
        """The most tokens of a full, fresh context that fits this room."""
        sizes = range(1, longest + 1)
        return bisect_left(
            sizes, True, key=lambda size: not fits_in(self.fresh_cost(size, size), room)
        )

    def rules(self) -> Rules:
        settings = self.settings
        return Rules(
            budget=Bytes({name: self.for_requests[name] for name in self.totals}),
            margin=self.margin,
            pool_size=self.pool_size,
            max_running=1 if settings.serialize_generation else max(settings.max_concurrent, 0),
            max_waiting=settings.max_queue_requests,
            max_waiting_bytes=settings.max_queue_memory_mb * MIB,
            starved_seconds=settings.free_memory_timeout,
            fifo=settings.fifo_queue,
        )

    def _per_token(self, computed: Bytes, tokens: int) -> Bytes:
        given = self.settings.bytes_per_token or self.settings.token_memory_kb * 1024
        return self._instead(computed, given * tokens if given else None)

    def _instead(self, computed: Bytes, given: int | None) -> Bytes:
        """Replaces our figure on the primary devices by one from a flag, shared out by size."""
        if given is None or not self.totals:
            return computed
        whole = self.of_primary(self.totals)
        shares = {name: given * self.totals[name] // whole for name in self.primary}
        return Bytes({**computed, **shares})


def host_arrays(size: int) -> Bytes:
    return Bytes({HOST: size}) - Bytes({HOST: _SMALL_ARRAYS})


def plan_budget(
    settings: Settings, footprint: Footprint, readings: Mapping[str, Reading], lengths: Lengths
) -> Budget:
    budget = choose_pool(settings, footprint, readings, lengths)
    if reason := hopeless(budget):
        raise StartupError(reason)
    return budget


def choose_pool(
    settings: Settings, footprint: Footprint, readings: Mapping[str, Reading], lengths: Lengths
) -> Budget:
    """Chooses the largest pool that fits, by readings taken before the model is loaded."""
    empty = Budget(
        settings=settings,
        footprint=footprint,
        totals=Bytes({name: reading.total for name, reading in readings.items()}),
    )
    free = Bytes({name: reading.free for name, reading in readings.items()}) & empty.limits
    pools = [
        replace(empty, pool_size=size, pool_tokens=tokens)
        for size, tokens in _pools(settings, lengths.usual)
    ]
    for budget in pools:
        wanted = budget.base
        # Unless the user asked for this many, as much again is left for longer requests.
        if budget.pool_size > 1 and settings.max_concurrent <= 0:
            wanted = (wanted + budget.contexts) | _long_request_on_gpus(budget, lengths)
        if fits_in(budget.standing + wanted, free):
            return budget
    return pools[-1]


def how_it_fits(
    settings: Settings,
    lengths: Lengths,
    host: Reading,
    footprint: Footprint,
    gpus: list[GpuReading],
) -> Fit:
    """Holds a footprint against the memory, with one warm context or the pool that is asked for."""
    readings = {HOST: host} | {gpu.name: Reading(total=gpu.total, free=gpu.free) for gpu in gpus}
    budget = Budget(
        settings=settings,
        footprint=footprint,
        totals=Bytes({name: reading.total for name, reading in readings.items()}),
        pool_size=settings.context_pool_size or max(settings.max_concurrent, 1),
        pool_tokens=_pools(settings, lengths.usual)[0][1],
    )
    free = Bytes({name: reading.free for name, reading in readings.items()}) & budget.limits
    lacking = budget.standing + budget.base - free
    lacking_for_long = (
        budget.standing + (budget.base | _long_request_on_gpus(budget, lengths)) - free
    )
    return Fit(
        starts=lacking.keys() <= {HOST},
        holds_long_request=lacking_for_long.keys() <= {HOST},
        host_holds_rest=HOST not in lacking,
    )


def _long_request_on_gpus(budget: Budget, lengths: Lengths) -> Bytes:
    if lengths.long <= budget.pool_tokens or budget.settings.context_pool_strict:
        return Bytes()
    cost = budget.fresh_cost(lengths.long, lengths.long)
    del cost[HOST]
    return cost


def hopeless(budget: Budget) -> str | None:
    """Why no request could ever run, if that is so."""
    smallest = budget.base if budget.pool_size else budget.fresh_cost(1, 1)
    for name, limit in budget.limits.items():
        model = budget.loaded[name] - budget.pool[name]
        requests = budget.pool[name] + smallest[name]
        if model + requests + budget.margin > limit:
            advice = (
                "a smaller quantisation, a lower --context-pool-size or -c"
                if name == HOST
                else "-ngl auto, without --n-cpu-moe"
            )
            return (
                f"{name} memory is limited to {limit // MIB} MiB, but the model takes "
                f"{model // MIB} MiB, the contexts and compute buffer {requests // MIB} MiB, "
                f"and the safety margin {budget.margin // MIB} MiB; try {advice}, "
                "or raise --memory-limit-mb if you set it"
            )
    return None


def _pools(settings: Settings, usual_tokens: int) -> list[tuple[int, int]]:
    """Sizes and lengths, best first. What a flag has set does not vary."""
    given_tokens = settings.context_pool_n_ctx or settings.context_length
    lengths = [given_tokens or usual_tokens]
    while not given_tokens and lengths[-1] >= 4 * ROW_MULTIPLE:
        lengths.append(lengths[-1] // 2)
    if settings.context_pool_size is not None:
        return [(settings.context_pool_size, length) for length in lengths]
    most = min(max(settings.max_concurrent, 0), LARGEST_POOL) or USUAL_POOL_SIZE
    pools = [(size, lengths[0]) for size in range(most, 1, -1)]
    pools += [(1, length) for length in lengths]
    return pools if settings.context_pool_strict else [*pools, (0, lengths[0])]


def how_many_fit(
    budget: Budget, room: Room, *, has_prefill: bool, longest: int
) -> dict[Obstacle, int]:
    """Returns how many short requests could start at once, by each limit that applies."""
    settings = budget.settings
    counts: dict[Obstacle, int] = {}
    if (seats := room.get(CONCURRENCY)) is not None:
        counts["concurrency"] = seats
    free_contexts = room.get(WARM_CONTEXTS) or 0
    if settings.context_pool_strict:
        counts["context_pool"] = free_contexts
    headroom = settings.ctx_headroom_tokens if has_prefill else 0
    usual_context = max(_SHORT_REQUEST_TOKENS, _SHORT_REPLY_TOKENS + headroom)
    context = settings.context_length or min(usual_context, longest)
    fresh = budget.fresh_cost(context, min(_SHORT_REQUEST_TOKENS, context))
    for limit in MEMORY_LIMITS:
        memory = room.memory(limit)
        in_warm = _times_in(budget.base, memory)
        if in_warm is not None and in_warm < free_contexts:
            counts[limit] = in_warm
        elif not settings.context_pool_strict:
            memory.subtract(times(budget.base, free_contexts))
            if (in_fresh := _times_in(fresh, memory)) is not None:
                counts[limit] = free_contexts + in_fresh
    return counts


def _times_in(cost: Bytes, memory: Bytes) -> int | None:
    """Returns how often the cost fits, or None if it takes nothing of these devices."""
    counts = [
        max(memory[name], 0) // size for name, size in cost.items() if size and name in memory
    ]
    return min(counts, default=None)
