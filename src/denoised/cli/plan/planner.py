"""Does the server's start-up memory accounting, without allocating anything."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from denoised.admission.budget import Budget, choose_pool, fits_gpus, hopeless, how_many_fit
from denoised.admission.gate import Gate, Reading
from denoised.admission.monitor import read_host
from denoised.cli.options import PlanOptions
from denoised.host.footprint import HOST
from denoised.models.description import describe
from denoised.models.loading import plan_backend
from denoised.runtime.devices import imagined_gpus
from denoised.settings import Settings

Change = dict[str, Any]  # new values of options

_SHORT_CONTEXTS = (1024, 512)


@dataclass(frozen=True, kw_only=True)
class Plan:
    budget: Budget
    readings: dict[str, Reading]  # before loading
    layers: dict[str, int]
    at_once: int  # 0 if it does not fit
    binding_limit: str
    gpus_suffice: bool
    uploaded: int  # bytes of weights, at each step


class Planner:
    def __init__(self, path: Path, options: PlanOptions) -> None:
        self.model = describe(path)
        self._gpus = imagined_gpus(options.gpu_memory)
        host = options.host_memory
        self._host = Reading(total=host, free=host) if host else read_host()

    def plan(self, settings: Settings) -> Plan:
        model, fits = self.model, partial(fits_gpus, settings, self.model.usual_context)
        backend = plan_backend(model.file.path, settings, fits, self._gpus)
        footprint, gpus = backend.footprint(model.longest(settings)), backend.placement.readings()
        backend.free()
        readings = {HOST: self._host} | {
            gpu.name: Reading(total=gpu.total, free=gpu.free) for gpu in gpus
        }
        budget = choose_pool(settings, footprint, readings, model.usual_context)
        taken = budget.loaded
        loaded = {name: replace(r, free=r.free - taken[name]) for name, r in readings.items()}
        gate = Gate(budget.rules(), lambda: loaded if settings.gpu_memory_guard else {})
        counts = how_many_fit(budget, gate)
        if hopeless(budget):
            counts = {"memory_limit": 0}
        elif any(each.free < 0 for each in loaded.values()):
            counts = {"free_memory": 0}
        binding, layers = min(counts, key=counts.__getitem__), backend.placement.device_layers
        suffice, uploaded = fits(footprint, gpus), backend.placement.uploads(model.file).total()
        return Plan(
            budget=budget,
            readings=readings,
            layers=layers,
            at_once=counts[binding],
            binding_limit=binding,
            gpus_suffice=suffice,
            uploaded=uploaded,
        )

    def remedies(self, settings: Settings) -> list[tuple[Change, Plan]]:
        """Returns changes of options that make the model fit, each with its plan."""
        found = []
        for alternatives in (self._smaller_pools(settings), *self._less_on_gpus(settings)):
            plans = ((c, self.plan(settings.model_copy(update=c))) for c in alternatives)
            if first := next(((change, plan) for change, plan in plans if plan.at_once), None):
                found.append(first)
        return found

    def _smaller_pools(self, settings: Settings) -> Iterator[Change]:
        yield {"context_pool_size": 1}
        for tokens in (self.model.usual_context, *_SHORT_CONTEXTS):
            yield {"context_pool_size": 1, "context_pool_n_ctx": tokens}

    def _less_on_gpus(self, settings: Settings) -> Iterator[list[Change]]:
        if self.plan(settings).gpus_suffice:
            return
        layers = range(self.model.layers + 1)

        def suffices(count: int) -> bool:
            return self.plan(settings.model_copy(update={"n_cpu_moe": count})).gpus_suffice

        if self.model.has_experts and (count := bisect_left(layers, True, key=suffices)) in layers:
            yield [{"n_cpu_moe": count}]
        yield [{"n_gpu_layers": "auto"}]
