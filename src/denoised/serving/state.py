"""A loaded model with its engine and its queue: all that exists only once loading has ended."""

import asyncio
import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from denoised.admission.budget import Budget, fits_gpus, plan_budget
from denoised.admission.gate import Gate, Reading
from denoised.admission.monitor import Monitor
from denoised.admission.queue import Queue
from denoised.decoding.method import Method
from denoised.decoding.task import Traits
from denoised.engine.client.engine import Engine
from denoised.engine.client.supervisor import Supervisor
from denoised.engine.messages import Load, Planned
from denoised.errors import InvalidRequest, StartupError
from denoised.fetch.locate import locate
from denoised.footprint import HOST, MIB
from denoised.models.description import Description, describe
from denoised.models.loading import gpus_in_use, plan_backend
from denoised.serving.model import Model
from denoised.serving.sizing import Sizer
from denoised.settings import Settings
from denoised.telemetry.logs import configure_logs

Result = TypeVar("Result")


@dataclass(frozen=True)
class ServerState:
    model: Model
    engine: Engine
    supervisor: Supervisor
    planned: Planned
    budget: Budget
    sizer: Sizer
    queue: Queue
    method: Method  # the family's, with the server's flags applied
    traits: Traits
    at_start: dict[str, Reading]

    @property
    def cache_room(self) -> int:
        """The prompt cache may have only what the running requests leave."""
        if not self.method.prefix_unit:
            return 0
        room, most = self.queue.gate.room()[HOST], self.budget.settings.cache_ram * MIB
        return room if most < 0 else min(room, most)

    @property
    def usual_limit(self) -> int:
        """The output limit that records show where nobody set one. 0 is none."""
        return self.method.default_limit or 0


async def load_state(settings: Settings, monitor: Monitor) -> ServerState:
    if settings.require_gpu and not (settings.model and settings.model.exists()):
        await _in_background(partial(_check_devices, settings))
    description = await _in_background(lambda: describe(locate(settings)))
    fits = partial(fits_gpus, settings, description.usual_context)
    engine = Engine(description.longest(settings), settings.step_timeout, monitor.update)
    engine.spawn(partial(plan_backend, description.file.path, settings, fits))
    try:
        model = await _in_background(lambda: Model(description, settings))
        planned = await engine.planned()
        method = _default_method(description, settings, planned)
        await monitor.settle()
        at_start = {HOST: monitor.host(), **monitor.readings()}
        budget = plan_budget(settings, planned.footprint, at_start, description.usual_context)
        load = _load(settings, budget, model)
        ready = await engine.load(load)
        budget = replace(budget, unreported=ready.unreported)
    except BaseException:
        await engine.stop()
        raise
    monitor.mapped = min(planned.footprint.mapped, budget.model[HOST])
    gate = Gate(budget.rules(), monitor.readings if settings.gpu_memory_guard else dict)
    on_graph = planned.backend == "graph"
    same_plan = partial(plan_backend, description.file.path, _pinned(settings, planned))
    return ServerState(
        model=model,
        engine=engine,
        supervisor=Supervisor(engine, same_plan, planned, load),
        planned=planned,
        budget=budget,
        sizer=Sizer(budget, description.context_length, one_batch=not on_graph),
        queue=Queue(gate, settings.queue_timeout_ms / 1000 or None),
        method=method,
        traits=replace(model.traits, has_cache=on_graph, step_rows=description.step_rows(settings)),
        at_start=at_start,
    )


def _check_devices(settings: Settings) -> None:
    """Before a download of many gigabytes. In a child, so that this process loads no driver."""
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, configure_logs, ("error",)) as child:
        try:
            child.submit(gpus_in_use, settings).result()
        except BrokenProcessPool:
            raise StartupError("the search for GPUs crashed; check their driver") from None


def _default_method(description: Description, settings: Settings, planned: Planned) -> Method:
    method = description.method(settings, on_gpu=planned.offloaded_layers > 0)
    try:
        method.validate(description.step_rows(settings))
    except InvalidRequest as error:
        raise StartupError(f"--{error.message.replace('_', '-')}") from None
    return method


def _pinned(settings: Settings, planned: Planned) -> Settings:
    """Settings that give this placement again, whatever is free by then."""
    placement = {
        "backend": planned.backend,
        "n_gpu_layers": planned.offloaded_layers,
        "device": list(planned.gpu_layers) or ["none"],
        "tensor_split": list(planned.gpu_layers.values()),
        "split_mode": "layer",
        "require_gpu": False,  # a named device that has gone is an error anyway
    }
    return settings.model_copy(update=placement)


def _load(settings: Settings, budget: Budget, model: Model) -> Load:
    checks = settings.gpu_memory_guard and settings.post_context_memory_check
    least_free = budget.margin // 2 if checks else 0
    clear, batching = settings.context_pool_clear, settings.cont_batching
    pool, thinks = (budget.pool_size, budget.pool_tokens), settings.reasoning_budget >= 0
    return Load(*pool, clear, least_free, batching, model.decoders(), thinks)


async def _in_background(work: Callable[[], Result]) -> Result:
    """Unlike `asyncio.to_thread`, it lets the process end in the middle of a long download."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
