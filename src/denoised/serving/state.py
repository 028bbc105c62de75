"""A loaded model with its engine and its queue: all that exists only once loading has ended."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import structlog

from denoised.admission.budget import Budget, how_it_fits, plan_budget
from denoised.admission.gate import Gate
from denoised.admission.monitor import Monitor
from denoised.admission.queue import Queue
from denoised.admission.sizing import Sizer
from denoised.decoding.method import Method
from denoised.engine.client.engine import Engine
from denoised.engine.client.supervisor import Supervisor
from denoised.engine.decoders import Decoders
from denoised.engine.messages import Load, Planned
from denoised.errors import InvalidRequest, StartupError
from denoised.fetch.locate import locate, with_projector
from denoised.fetch.options import FetchOptions
from denoised.fetch.progress import Progress
from denoised.host import system
from denoised.host.footprint import HOST, MIB
from denoised.models.description import Description, describe
from denoised.models.facts import ServerFacts
from denoised.models.loading import gpus_in_use, plan_backend
from denoised.serving.model import Model
from denoised.serving.prepare import Preparer
from denoised.serving.resolver import Resolver
from denoised.serving.workers import Workers
from denoised.settings import Settings
from denoised.telemetry.accounting import MemoryAccounting
from denoised.telemetry.logs import configure_logs

log = structlog.get_logger()

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class ServerState:
    model: Model
    engine: Engine
    supervisor: Supervisor
    planned: Planned
    queue: Queue
    facts: ServerFacts
    resolver: Resolver
    preparer: Preparer
    accounting: MemoryAccounting


async def load_state(
    settings: Settings, monitor: Monitor, workers: Workers, download: Progress
) -> ServerState:
    if settings.require_gpu and not (settings.model and settings.model.exists()):
        await _in_background(partial(_check_devices, settings))
    fetching = FetchOptions(progress=download)
    description = await _in_background(lambda: describe(locate(settings, fetching)))
    settings = await _in_background(partial(with_projector, settings, description, fetching))
    lengths = description.lengths(settings)
    fits = partial(how_it_fits, settings, lengths, monitor.host())
    file = description.file
    engine = Engine(
        longest=description.longest(settings),
        load_timeout=settings.load_timeout,
        step_timeout=settings.step_timeout,
        measured=monitor.update,
        check_file=file.require_unchanged,
    )
    engine.spawn(partial(plan_backend, file.parts, settings, fits, may_measure=True))
    try:
        model = await _in_background(lambda: Model(description, settings))
        planned = await engine.planned()
        method = _default_method(description, settings, planned)
        await monitor.settle()
        at_start = {HOST: monitor.host(), **monitor.readings()}
        budget = plan_budget(settings, planned.footprint, at_start, lengths)
        if planned.gpus:
            log.info(planned.placement)
        load = _load(settings, budget, Decoders(method, model.text_tools()))
        ready = await engine.load(load)
        budget = replace(budget, unreported=ready.unreported)
    except BaseException:
        await engine.stop()
        raise
    monitor.mapped = min(planned.footprint.mapped, budget.model[HOST])
    has_prefill = method.parameters.shape.has_prefill
    cache_limit = settings.cache_ram * MIB if has_prefill else 0
    rules = replace(budget.rules(), cache_limit=cache_limit)
    gate = Gate(rules, monitor.readings if settings.gpu_memory_guard else dict)
    queue = Queue(gate, settings.queue_timeout_ms / 1000 or None)
    on_graph = planned.backend == "graph"
    traits = replace(model.traits, has_cache=on_graph, step_rows=description.step_rows(settings))
    sizer = Sizer(
        budget=budget,
        model_tokens=description.context_length,
        model_limit=method.facts.default_limit,
        one_batch=not on_graph,
    )
    facts = ServerFacts(
        name=model.name,
        architecture=file.architecture,
        path=str(file.path),
        backend=planned.backend,
        threads=planned.threads,
        offloaded_layers=planned.offloaded_layers,
        longest=sizer.longest,
        default_limit=settings.output_limit or method.facts.default_limit,
        parameters=method.parameters,
    )
    same_plan = partial(plan_backend, file.parts, _pinned(settings, planned))
    return ServerState(
        model=model,
        engine=engine,
        supervisor=Supervisor(engine, same_plan, planned, load),
        planned=planned,
        queue=queue,
        facts=facts,
        resolver=Resolver(
            settings=settings,
            model=model,
            parameters=method.parameters,
            traits=traits,
            default_limit=facts.default_limit,
            uses_batch_sizes=has_prefill or not on_graph,
        ),
        preparer=Preparer(
            settings=settings,
            model=model,
            method=method,
            traits=traits,
            sizer=sizer,
            room=queue.room_alone,
            workers=workers,
        ),
        accounting=MemoryAccounting(facts, budget, queue, monitor, at_start),
    )


def _check_devices(settings: Settings) -> None:
    """Looks for a GPU before a large download, in a child so that we load no driver here."""
    try:
        system.in_child(_find_gpus, settings)
    except ChildProcessError:
        raise StartupError("GPU detection crashed; check the GPU driver") from None


def _find_gpus(settings: Settings) -> None:
    configure_logs("error")
    gpus_in_use(settings)


def _default_method(description: Description, settings: Settings, planned: Planned) -> Method[Any]:
    method = description.method(settings, on_gpu=planned.offloaded_layers > 0)
    try:
        settings.check(method.parameters, description.step_rows(settings))
    except InvalidRequest as error:
        raise StartupError(f"--{error.message.replace('_', '-')}") from None
    return method


def _pinned(settings: Settings, planned: Planned) -> Settings:
    """Settings that give this placement again, whatever is free by then."""
    placement = {
        "backend": planned.backend,
        "n_gpu_layers": planned.offloaded_layers,
        "n_cpu_moe": planned.host_expert_layers,
        "op_offload": planned.may_upload,
        "device": list(planned.gpu_layers) or ["none"],
        "tensor_split": list(planned.gpu_layers.values()),
        "split_mode": "layer",
        "require_gpu": False,  # a named device that has gone is an error anyway
    }
    return settings.model_copy(update=placement)


def _load(settings: Settings, budget: Budget, decoders: Decoders) -> Load:
    checks = settings.gpu_memory_guard and settings.post_context_memory_check
    least_free = budget.margin // 2 if checks else 0
    return Load(
        pool_size=budget.pool_size,
        pool_tokens=budget.pool_tokens,
        clear=settings.context_pool_clear,
        least_free=least_free,
        batching=settings.cont_batching,
        decoders=decoders,
        cache_events=bool(settings.kv_events),
    )


async def _in_background(work: Callable[[], Result]) -> Result:
    """Runs work in a daemon thread, so that the process can exit during a long download."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
