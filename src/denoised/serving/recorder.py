"""Turns the moments of a request into audit records and metrics."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import asdict
from itertools import count

from denoised import __version__
from denoised.admission.monitor import Monitor
from denoised.errors import ClientLeft, Draining, RequestError
from denoised.serving.reports import full, summary
from denoised.serving.reports.books import Books
from denoised.serving.reports.readings import Json, Readings
from denoised.serving.request import Request
from denoised.serving.trace import Asked, Caller, Trace
from denoised.settings import Settings
from denoised.telemetry.audit import AuditLog
from denoised.telemetry.metrics import Metrics


class Recorder:
    books: Books  # once the model is loaded

    def __init__(self, settings: Settings, monitor: Monitor) -> None:
        self.audit = AuditLog(settings.audit_log if settings.audit else None)
        self.metrics = Metrics()
        self._open: dict[int, Trace] = {}
        self._settings = settings
        self._form = full if settings.audit_full else summary
        self._readings: Callable[[], Readings] = lambda: Readings.of(
            monitor, {}, [], settings.gpu_memory_policy
        )
        self._ids = count(1)
        self._model = {"model": "", "model_arch": ""}

    def server_started(self, books: Books, port: int) -> None:
        self.books, self._readings, model = books, books.now, books.station.model
        self._model = {"model": model.name, "model_arch": model.description.file.architecture}
        ours = {"version": __version__, "backend": books.station.planned.backend}
        self._write("server_start", None, ours | self._form.server_start(books, port))

    def arrived(self, endpoint: str, caller: Caller) -> Trace:
        trace = Trace(next(self._ids), endpoint, caller)
        self._open[trace.id] = trace
        return trace

    def began(self, trace: Trace, request: Request) -> None:
        station, temperature = self.books.station, request.options.temperature
        trace.asked = Asked(
            max_tokens=request.max_tokens or station.usual_limit,
            temperature=getattr(station.sampler, "temperature", 0.0)
            if temperature is None
            else temperature,
            stream=request.stream,
            allocation=request.allocation,
        )
        self._write("request_begin", trace, self._form.request_begin(self.books, trace.asked))

    def admitted(self, trace: Trace) -> None:
        trace.admission = self.books.moment()
        fields = self._form.request_memory_admitted(self.books, trace, trace.admission)
        self._write("request_memory_admitted", trace, _waiting(trace) | fields)

    def closed(self, trace: Trace, error: RequestError | None = None) -> None:
        """Only the first call for a request writes."""
        if not self._open.pop(trace.id, None):
            return
        trace.closed_at = time.monotonic()
        _count(self.metrics, trace, error)
        if error:
            outcome = {"error": error.message, "cause": error.code, "param": error.param}
            fields = (
                outcome
                | error.numbers
                | _account(trace)
                | self._form.request_error(self._readings())
            )
            self._write("request_error", trace, fields)
        elif trace.admission:
            reasons = [choice.finish_reason for choice in trace.choices]
            ours = {
                "success": True,
                "finish_reason": reasons[0],
                "choices": len(reasons),
                "seed": trace.seed,
            }
            fields = self._form.generation_complete(self.books, trace, trace.admission)
            self._write("generation_complete", trace, ours | _account(trace) | fields)

    async def settle(self) -> None:
        """At the very end: closes what is still open, such as uploads, and waits for the file."""
        for trace in list(self._open.values()):
            self.closed(trace, Draining("the server is shutting down"))
        await asyncio.to_thread(self.audit.flush)

    def _write(self, event: str, trace: Trace | None, fields: Json) -> None:
        if not self._settings.audit:
            return
        who = (
            {"request_id": trace.id, "endpoint": trace.endpoint, **asdict(trace.caller)}
            if trace
            else {}
        )
        who.pop("key_digest", None)
        if self._settings.audit_full and self._settings.audit_memory_pressure:
            fields["memory_pressure"] = self._readings().pressure()
        self.audit.write(event, self._model | who | fields)


def _count(metrics: Metrics, trace: Trace, error: RequestError | None) -> None:
    left, steps = isinstance(error, ClientLeft), trace.effort.steps
    if error and not trace.admission and not left:
        metrics.rejections.labels(error.code).inc()
        return
    reason = "cancelled" if left else "error" if error else trace.choices[0].finish_reason
    metrics.requests.labels(reason).inc()
    if trace.admission:
        metrics.prompt_tokens.inc(trace.prompt_tokens)
        metrics.cached_tokens.inc(trace.cached_tokens)
        metrics.generated_tokens.inc(trace.output_tokens)
        metrics.steps.inc(steps)
        metrics.canvas_retries.inc(trace.effort.retries)
        metrics.queue_time.observe(trace.queue_seconds)
    if trace.first_text_seconds is not None:
        metrics.first_token.observe(trace.first_text_seconds)
    if not error:
        metrics.latency.observe(trace.seconds)
        metrics.tokens_a_step.observe(trace.output_tokens / max(steps, 1))
        metrics.batch_size.observe(trace.effort.batch_size)


def _waiting(trace: Trace) -> Json:
    tickets = [choice.ticket for choice in trace.choices]
    return {
        "queue_place": tickets[0].place if tickets and tickets[0].number else None,
        "waited_for": sorted({obstacle for ticket in tickets for obstacle in ticket.waited_for}),
    }


def _account(trace: Trace) -> Json:
    """Where the time went, whatever the outcome."""
    effort = trace.effort
    return {
        **_waiting(trace),
        "steps": effort.steps,
        "canvas_retries": effort.retries,
        "batch_size": round(effort.batch_size, 2),
        "cached_tokens": trace.cached_tokens,
        "output_tokens": trace.output_tokens,
        "timing_s": {
            "tokenize": trace.tokenising_seconds,
            "queue": trace.queue_seconds,
            "context_pool_wait": 0.0,  # it is part of the time in the queue
            "context": effort.context_seconds,
            "encoding": effort.encoding_seconds,
            "denoising": effort.denoising_seconds,
            "generation": trace.generation_seconds,
            "first_text": trace.first_text_seconds,
            "total": trace.seconds,
        },
    }
