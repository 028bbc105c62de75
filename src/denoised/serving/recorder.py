"""Turns the moments of a request into audit records."""

import time
from itertools import count
from typing import Any

from denoised.errors import RequestError
from denoised.serving.request import Request
from denoised.serving.station import Station
from denoised.serving.trace import Trace
from denoised.settings import Settings
from denoised.telemetry.audit import AuditLog


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.audit = AuditLog(settings.audit_log)
        self._settings = settings
        self._ids = count(1)
        self._model: dict[str, Any] = {}

    def server_started(self, station: Station, port: int) -> None:
        architecture = station.model.description.file.architecture
        self._model = {"model": station.model.name, "model_arch": architecture}
        self.audit.write(
            "server_start", {**self._model, "server": {"host": self._settings.host, "port": port}}
        )

    def arrived(self, endpoint: str, x_request_id: str) -> Trace:
        return Trace(next(self._ids), endpoint, x_request_id)

    def began(self, trace: Trace, request: Request) -> None:
        self._write(
            "request_begin",
            trace,
            request={"max_tokens": request.max_tokens, "stream": request.stream},
        )

    def admitted(self, trace: Trace) -> None:
        trace.admitted_at = time.monotonic()
        wait_ms = int(1000 * (trace.admitted_at - trace.arrived_at))
        self._write(
            "request_memory_admitted",
            trace,
            queue={"ticket": trace.choices[0].ticket.number, "wait_ms": wait_ms},
        )

    def closed(self, trace: Trace, error: RequestError | None = None) -> None:
        """Only the first call for a request writes."""
        if trace.closed:
            return
        trace.closed = True
        if error:
            self._write("request_error", trace, error=error.message, cause=error.code)
            return
        (choice,) = trace.choices
        tokens = {"prompt": choice.prompt_tokens, "output": choice.output_tokens}
        self._write(
            "generation_complete",
            trace,
            success=True,
            tokens=tokens,
            steps=choice.effort.steps,
            timing_s={
                "encoding": choice.effort.encoding_seconds,
                "denoising": choice.effort.denoising_seconds,
            },
        )

    def _write(self, event: str, trace: Trace, **fields: Any) -> None:
        self.audit.write(
            event,
            {
                **self._model,
                "request_id": trace.id,
                "endpoint": trace.endpoint,
                "x_request_id": trace.x_request_id,
                **fields,
            },
        )
