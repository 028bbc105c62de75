"""A loaded model with its engine and its queue: all that exists only once loading has ended."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import psutil

from denoised.admission.budget import Budget
from denoised.admission.gate import Gate
from denoised.admission.queue import Queue
from denoised.decoding.task import Sampler, Traits
from denoised.engine.client import Engine
from denoised.engine.messages import Load, Planned
from denoised.errors import InvalidRequest, StartupError
from denoised.fetch.locate import locate
from denoised.footprint import HOST, Bytes
from denoised.models.description import describe
from denoised.models.loading import plan_backend
from denoised.serving.model import Model
from denoised.serving.sampling import configured
from denoised.settings import Settings

Result = TypeVar("Result")


@dataclass
class Station:
    model: Model
    engine: Engine
    planned: Planned
    budget: Budget
    queue: Queue
    sampler: Sampler  # the family's, with the server's flags applied
    traits: Traits


async def open_station(settings: Settings) -> Station:
    description = await _in_background(lambda: describe(locate(settings)))
    step_rows = description.step_rows(settings.canvas_length)
    engine = Engine(
        partial(plan_backend, description.file.path, settings, step_rows),
        description.context_length,
    )
    try:
        model = await _in_background(lambda: Model(description, settings))
        planned = await engine.planned()
        limits = Bytes(
            {HOST: psutil.virtual_memory().total, **{g.name: g.total for g in planned.gpus}}
        )
        budget = Budget(planned.footprint, limits, 2, min(2048, description.context_length))
        try:
            sampler = configured(
                description.sampler(on_gpu=planned.offloaded_layers > 0), settings, step_rows
            )
        except InvalidRequest as error:
            raise StartupError(f"--{error.message.replace('_', '-')}") from None
        await engine.load(Load(budget.pool_size, budget.pool_tokens))
    except BaseException:
        await engine.stop()
        raise
    traits = replace(model.traits, has_cache=planned.backend == "graph", step_rows=step_rows)
    return Station(model, engine, planned, budget, Queue(Gate(budget.rules())), sampler, traits)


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
