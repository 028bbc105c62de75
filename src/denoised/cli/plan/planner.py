"""Does the server's start-up memory accounting, without allocating anything."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from denoised.admission.books import Reading
from denoised.admission.budget import Budget, choose_pool, hopeless, how_it_fits, how_many_fit
from denoised.admission.gate import Gate
from denoised.admission.monitor import read_host
from denoised.admission.room import Room
from denoised.admission.sizing import Sizer
from denoised.admission.tickets import Obstacle
from denoised.cli.options import PlanOptions
from denoised.host.footprint import HOST, Bytes, fits_in
from denoised.models.description import describe
from denoised.models.loading import plan_backend
from denoised.runtime.devices import imagined_gpus
from denoised.runtime.placement import Placement
from denoised.settings import Settings

Change = dict[str, Any]  # new values of options

_SHORT_CONTEXTS = (1024, 512)


@dataclass(frozen=True, kw_only=True)
class Plan:
    budget: Budget
    readings: dict[str, Reading]  # before loading
    placement: Placement
    at_once: int  # short requests, in warm and in fresh contexts; 0 if the model does not fit
    binding_limit: str
    longest: int  # in tokens, of a prompt with its reply, if memory were no limit
    reachable: int  # how much of that fits, for a request that runs alone
    gpus_suffice: bool
    uploaded: int  # the most bytes of weights, at each step


class Planner:
    def __init__(self, path: Path, options: PlanOptions) -> None:
        self.model = describe(path)
        self._gpus = imagined_gpus(options.gpu_memory)
        host = options.host_memory
        self._host = Reading(total=host, free=host) if host else read_host()

    def plan(self, settings: Settings) -> Plan:
        model = self.model
        lengths = model.lengths(settings)
        fits = partial(how_it_fits, settings, lengths, self._host)
        backend = plan_backend(model.file.path, settings, fits, self._gpus)
        footprint = backend.footprint(model.longest(settings))
        gpus = backend.placement.readings()
        backend.free()
        readings = {HOST: self._host}
        for gpu in gpus:
            readings[gpu.name] = Reading(total=gpu.total, free=gpu.free)
        budget = choose_pool(settings, footprint, readings, lengths)
        longest = Sizer(budget=budget, model_tokens=model.context_length).longest
        room = _idle_room(budget, readings)
        counts: dict[Obstacle, int]
        if hopeless(budget):
            counts = {"memory_limit": 0}
        elif any(reading.free < budget.loaded[name] for name, reading in readings.items()):
            counts = {"free_memory": 0}
        else:
            has_prefill = model.shape(settings).has_prefill
            counts = how_many_fit(budget, room, has_prefill=has_prefill, longest=longest)
        binding_limit = min(counts, key=lambda limit: counts[limit])
        at_once = counts[binding_limit]
        return Plan(
            budget=budget,
            readings=readings,
            placement=backend.placement,
            at_once=at_once,
            binding_limit=binding_limit,
            longest=longest,
            reachable=_reachable(budget, room.least_memory(), longest) if at_once else 0,
            gpus_suffice=fits(footprint, gpus).starts,
            uploaded=backend.placement.uploads(model.file).total(),
        )

    def remedies(self, settings: Settings) -> list[tuple[Change, Plan]]:
        """Returns changes of options that make the model fit, each with its plan."""
        found = []
        for alternatives in (self._smaller_pools(settings), *self._less_on_gpus(settings)):
            for change in alternatives:
                plan = self.plan(settings.model_copy(update=change))
                if plan.at_once:
                    found.append((change, plan))
                    break
        return found

    def _smaller_pools(self, settings: Settings) -> Iterator[Change]:
        yield {"context_pool_size": 1}
        for tokens in (self.model.lengths(settings).usual, *_SHORT_CONTEXTS):
            yield {"context_pool_size": 1, "context_pool_n_ctx": tokens}

    def _less_on_gpus(self, settings: Settings) -> Iterator[list[Change]]:
        if self.plan(settings).gpus_suffice:
            return
        layers = range(self.model.layers + 1)

        def suffices(count: int) -> bool:
            return self.plan(settings.model_copy(update={"n_cpu_moe": count})).gpus_suffice

        if self.model.has_experts:
            fewest = bisect_left(layers, True, key=suffices)
            if fewest in layers:
                yield [{"n_cpu_moe": fewest}]
        yield [{"n_gpu_layers": "auto"}]


def _idle_room(budget: Budget, readings: dict[str, Reading]) -> Room:
    """Returns the room that the gate has once the model is loaded."""
    loaded = {
        name: replace(reading, free=reading.free - budget.loaded[name])
        for name, reading in readings.items()
    }
    return Gate(budget.rules(), lambda: loaded if budget.settings.gpu_memory_guard else {}).spare()


def _reachable(budget: Budget, memory: Bytes, longest: int) -> int:
    """Returns the longest context that a request can grow to in this memory.

    Only its last context must fit: a request that lacks room for two prefills again.
    """
    warm = min(budget.warm_tokens, longest)
    if budget.settings.context_pool_strict:
        return warm
    least_context = budget.settings.context_length or 0

    def is_too_long(tokens: int) -> bool:
        return not fits_in(budget.fresh_cost(max(least_context, tokens), tokens), memory)

    return max(warm, bisect_left(range(1, longest + 1), True, key=is_too_long))
