"""The server behind the routes: its life cycle, and the way in for requests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import structlog

from denoised.admission.monitor import Monitor
from denoised.errors import EngineLost, NotReady, StartupError
from denoised.fetch.catalogue import suggestion
from denoised.footprint import HOST
from denoised.serving.recorder import Recorder
from denoised.serving.reports.books import Books
from denoised.serving.reports.memory import memory_report
from denoised.serving.request import Request
from denoised.serving.run import Run
from denoised.serving.station import Station, open_station
from denoised.serving.trace import Trace
from denoised.settings import Settings

log = structlog.get_logger()

_QUIET_SECONDS = 3
_USUAL_WORKERS = 4


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._monitor = Monitor()
        self.recorder = Recorder(settings, self._monitor)
        self.workers = ThreadPoolExecutor(settings.http_worker_threads or _USUAL_WORKERS)
        self._station: Station | None = None
        self._runs: set[Run] = set()

    @property
    def station(self) -> Station:
        if self._station is None:
            raise NotReady("the model is loading", retry_after=5)
        return self._station

    async def serve(self, url: str, port: int) -> NoReturn:
        """Loads the model, and keeps it served until this is cancelled."""
        # Said late, so that a mistake in the command gets one line and nothing else.
        notice = f"listening at {url} while the model loads"
        waiting = asyncio.get_running_loop().call_later(_QUIET_SECONDS, log.info, notice)
        try:
            station = self._station = await open_station(self.settings, self._monitor)
        finally:
            waiting.cancel()
        waking = asyncio.create_task(station.queue.keep_waking())
        try:
            self.recorder.server_started(Books(station, self._monitor), port)
            _greet(self.settings, station, url)
            await station.engine.serve()
        except EngineLost as lost:
            raise StartupError(f"{lost}; start the server again") from None
        finally:
            waking.cancel()
            await station.engine.stop()

    def start(self, request: Request, trace: Trace) -> Run:
        station = self.station
        self.recorder.began(trace, request)
        run = Run(request, trace, station, self.recorder, self.workers)
        self._runs.add(run)
        run.task.add_done_callback(lambda _: self._runs.discard(run))
        return run

    def memory(self) -> dict[str, Any]:
        _ = self.station
        return memory_report(self.recorder.books, self.recorder.audit.lost_records)


def _greet(settings: Settings, station: Station, url: str) -> None:
    planned, budget = station.planned, station.budget
    if not station.model.description.chat_template and not settings.chat_template_file:
        log.warning("the model has no chat template; chats become lines of 'role: content'")
    if not settings.model and not settings.hf_repo:
        gpu_bytes = sum(gpu.total for gpu in planned.gpus)
        advice = suggestion(gpu_bytes, budget.totals[HOST])
        log.info(f"smol-diffusion is a small demonstration, and often wrong. {advice}")
    devices = ", ".join(gpu.name for gpu in planned.gpus) or "the CPU"
    log.info(
        f"{station.model.name} is ready at {url} ({planned.backend} back end on {devices}; "
        f"{budget.pool_size} warm contexts of {budget.pool_tokens} tokens)"
    )
