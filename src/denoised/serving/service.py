"""The server behind the routes: its life cycle, and the way in for requests."""

import asyncio
import gc
import hashlib
from collections.abc import Callable
from gettext import ngettext
from typing import Any, NoReturn

import structlog

from denoised.admission.monitor import Monitor
from denoised.chat.template import PLAIN_TEMPLATE
from denoised.errors import (
    Draining,
    FileOverwritten,
    ModelChanged,
    NotReady,
    RequestError,
    Restarting,
)
from denoised.fetch.catalogue import suggestion
from denoised.fetch.progress import Progress
from denoised.host.footprint import HOST
from denoised.predecessor import full, summary
from denoised.predecessor.memory import memory_keys
from denoised.serving.backlog import Backlog
from denoised.serving.kv_events import CacheEvents
from denoised.serving.resolved import Resolved
from denoised.serving.run import Run
from denoised.serving.state import ServerState, load_state
from denoised.serving.workers import Workers
from denoised.settings import Settings
from denoised.settings.admission import LARGEST_POOL
from denoised.settings.flags import flag
from denoised.telemetry.memory import memory_report
from denoised.telemetry.metrics import gauges
from denoised.telemetry.recorder import Recorder
from denoised.telemetry.trace import Caller, Trace

log = structlog.get_logger()

_QUIET_SECONDS = 3
_RETRY_SECONDS = 5
_EXPLAINING_SECONDS = 3  # before an exit, for clients and health checks to learn its reason


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._monitor = Monitor()
        self.recorder = Recorder(settings, self._monitor, full if settings.audit_full else summary)
        self.workers = Workers(settings)
        self.backlog = Backlog(settings.max_unsent_mb)
        endpoint = settings.kv_events
        self._cache_events = CacheEvents(settings, endpoint) if endpoint else None
        self.loaded = asyncio.Event()
        self._download = Progress()
        self._state: ServerState | None = None
        self._runs: set[Run] = set()
        self._draining = False
        self._refusal: Callable[[], RequestError] = _draining

    @property
    def state(self) -> ServerState:
        if self._state is None:
            raise _loading(self._download)
        return self._state

    def sees_images(self) -> bool:
        """Raises while the model loads, so that an image gets a 503 and not a 400."""
        return self.state.model.vision is not None

    def unhealthy(self) -> RequestError | None:
        if self._draining:
            return self._refusal()
        if self._state is None:
            return _loading(self._download)
        if not self._state.engine.ready:
            return Restarting("the engine is restarting", retry_after=_RETRY_SECONDS)
        return None

    async def serve(self, url: str, port: int) -> NoReturn:
        """Loads the model, and keeps it served until this is cancelled or the engine gives up."""
        # The notice is delayed, so that a mistake in the command prints only its error.
        notice = f"listening at {url} while the model loads"
        waiting = asyncio.get_running_loop().call_later(_QUIET_SECONDS, log.info, notice)
        try:
            state = await load_state(self.settings, self._monitor, self.workers, self._download)
        finally:
            waiting.cancel()
        self._state = state
        gc.collect()
        gc.freeze()  # a collection holds the GIL, and need not go through all that was loaded
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(state.queue.keep_waking())]
        if events := self._cache_events:
            state.engine.on_cache_change = events.publish
            tasks.append(asyncio.create_task(events.replay()))
        try:
            self.recorder.server_started(state.accounting, port)
            self.loaded.set()
            _greet(self.settings, state, url)
            await state.supervisor.run(state.queue.set_open)
        except FileOverwritten:
            self._refusal = _overwritten
            await self.drain(0)
            await asyncio.sleep(_EXPLAINING_SECONDS)
            raise
        finally:
            for task in tasks:
                task.cancel()
            await self.drain(0)
            await state.engine.stop()
            if events:
                events.close()

    async def drain(self, seconds: float) -> None:
        """Refuses new and queued requests, and gives running ones this long to finish."""
        self._draining = True
        for run in self._runs:
            if not run.admitted:
                run.cancel(self._refusal())
        if seconds and self._runs:
            await asyncio.wait([run.task for run in self._runs], timeout=seconds)
        for run in self._runs:
            run.cancel(self._refusal())
        if self._runs:
            await asyncio.wait([run.task for run in self._runs])

    def start(self, request: Resolved, caller: Caller, trace: Trace) -> Run:
        """Starts a request's run. While the engine restarts, requests queue."""
        state = self.state
        self.recorder.began(trace, request.asked)
        if self._draining:
            raise self._refusal()
        owner = _cache_owner(caller, request.cache_salt)
        run = Run(request, owner, trace, state.preparer, state.queue, state.engine, self.recorder)
        self._runs.add(run)
        run.task.add_done_callback(lambda _: self._runs.discard(run))
        return run

    def memory(self) -> dict[str, Any]:
        accounting = self.state.accounting
        return memory_report(accounting, self.recorder.audit.lost_records) | memory_keys(accounting)

    def metrics(self) -> bytes:
        self.recorder.count_running()
        state = self._state
        current = gauges(
            state.accounting if state else None,
            lost_records=self.recorder.audit.lost_records,
            restarts=state.supervisor.restarts if state else 0,
            healthy=not self.unhealthy(),
        )
        return self.recorder.metrics.render(current)


def _cache_owner(caller: Caller, salt: str) -> str:
    """Each key has a prompt cache of its own for each salt."""
    key = caller.key.digest if caller.key else ""
    return f"{key}/{hashlib.sha256(salt.encode()).hexdigest()}" if salt else key


def _loading(download: Progress) -> NotReady:
    summary = download.summary
    message = f"the model is downloading: {summary}" if summary else "the model is loading"
    return NotReady(message, retry_after=_RETRY_SECONDS)


def _draining() -> Draining:
    return Draining("the server is shutting down", retry_after=_RETRY_SECONDS)


def _overwritten() -> ModelChanged:
    message = "the model's file was overwritten while in use, so the server is shutting down"
    return ModelChanged(message, retry_after=_RETRY_SECONDS)


def _greet(settings: Settings, state: ServerState, url: str) -> None:
    planned = state.planned
    budget = state.accounting.budget
    if not settings.on_loopback and not settings.requires_key:
        log.warning(f"anyone who can reach {url} can use it; set --api-key")
    if settings.chat_template and state.model.template.source == PLAIN_TEMPLATE:
        log.warning(
            "the model has no chat template, so chats are formatted as 'role: content' lines; "
            "--chat-template-file supplies a template"
        )
    for name in state.resolver.unused_flags():
        log.warning(f"{flag(name)} has no effect on this model")
    asked = min(settings.max_concurrent, LARGEST_POOL)
    if settings.context_pool_size is None and budget.pool_size < asked:
        log.warning(
            f"memory holds only {budget.pool_size} of the {asked} warm contexts that -np asks for; "
            "lower -c to make each context smaller, or run denoised plan to see the sizes"
        )
    if not settings.model and not settings.hf_repo:
        gpu_bytes = sum(gpu.total for gpu in planned.gpus)
        advice = suggestion(gpu_bytes, budget.totals[HOST])
        log.info(
            f"{state.model.description.name} is a small demonstration, and often wrong. {advice}"
        )
    kernels = "" if planned.kernels == "ggml" else f", with our {planned.kernels} kernels"
    contexts = ngettext("warm context", "warm contexts", budget.pool_size)
    log.info(
        f"{state.model.name} is ready at {url} ({planned.backend} back end on "
        f"{', '.join(planned.gpu_layers) or 'the CPU'}{kernels}; "
        f"{budget.pool_size} {contexts} of {budget.pool_tokens} tokens)"
    )
    if settings.kv_events and not state.facts.parameters.shape.has_prefill:
        log.warning("this model has no prompt cache, so --kv-events has nothing to publish")
    if settings.playground and url.startswith("http"):  # a replica has only a name
        log.info(f"open {url}/ in a browser to watch the model write")
