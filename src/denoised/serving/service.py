"""The server behind the routes: its life cycle, and the way in for requests."""

import asyncio
from typing import Any, NoReturn

import psutil
import structlog

from denoised.errors import EngineLost, NotReady, StartupError
from denoised.fetch.catalogue import suggestion
from denoised.serving.recorder import Recorder
from denoised.serving.request import Request
from denoised.serving.run import Run
from denoised.serving.station import Station, open_station
from denoised.serving.trace import Trace
from denoised.settings import Settings

log = structlog.get_logger()

_QUIET_SECONDS = 3


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.recorder = Recorder(settings)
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
            station = self._station = await open_station(self.settings)
        finally:
            waiting.cancel()
        try:
            self.recorder.server_started(station, port)
            self._greet(station, url)
            await station.engine.serve()
        except EngineLost as lost:
            raise StartupError(f"{lost}; start the server again") from None
        finally:
            await station.engine.stop()

    def start(self, request: Request, trace: Trace) -> Run:
        self.recorder.began(trace, request)
        run = Run(request, trace, self.station, self.settings, self.recorder)
        self._runs.add(run)
        run.task.add_done_callback(lambda _: self._runs.discard(run))
        return run

    def memory(self) -> dict[str, Any]:
        gate, budget = self.station.queue.gate, self.station.budget
        return {
            "model_memory_bytes": budget.footprint.weights.total(),
            "context_pool_memory_bytes": budget.pool.total(),
            "context_pool_size": budget.pool_size,
            "context_pool_available": len(gate.free_slots),
            "context_pool_reuses": self.station.queue.pool_hits,
            "context_pool_misses": self.station.queue.pool_misses,
            "active_request_memory_bytes": gate.booked.total(),
            "active_requests": len(gate.running),
            "queued_requests": len(gate.waiting),
            "status": "ok",
        }

    def _greet(self, station: Station, url: str) -> None:
        planned = station.planned
        if not station.model.description.chat_template and not self.settings.chat_template_file:
            log.warning("the model has no chat template; chats become lines of 'role: content'")
        if not self.settings.model and not self.settings.hf_repo:
            gpu_bytes = max((gpu.total for gpu in planned.gpus), default=0)
            log.info(
                "smol-diffusion is a small demonstration, and often wrong. "
                + suggestion(gpu_bytes, psutil.virtual_memory().total)
            )
        devices = ", ".join(gpu.name for gpu in planned.gpus) or "the CPU"
        log.info(
            f"{station.model.name} is ready at {url} ({planned.backend} back end, on {devices})"
        )
