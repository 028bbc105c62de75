"""Turns the moments of a request into audit records and metrics."""

import asyncio
import json
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Protocol

from denoised._version import find_version
from denoised.admission.monitor import Monitor
from denoised.errors import ClientLeft, Draining, RequestError
from denoised.settings import Settings
from denoised.telemetry.accounting import MemoryAccounting
from denoised.telemetry.audit import AuditLog
from denoised.telemetry.logs import stderr
from denoised.telemetry.memory import Json
from denoised.telemetry.metrics import Metrics
from denoised.telemetry.readings import Readings
from denoised.telemetry.trace import Asked, Caller, ChoiceTrace, Moment, Trace


class RecordForm(Protocol):
    """Gives the keys that each kind of record has, besides those that the recorder adds."""

    def server_start(self, accounting: MemoryAccounting, port: int) -> Json: ...

    def request_begin(self, accounting: MemoryAccounting, asked: Asked) -> Json: ...

    def request_memory_admitted(
        self, accounting: MemoryAccounting, trace: Trace, then: Moment
    ) -> Json: ...

    def generation_complete(
        self, accounting: MemoryAccounting, trace: Trace, asked: Asked, then: Moment
    ) -> Json: ...

    def request_error(self, readings: Readings) -> Json: ...

    def every_record(self, readings: Callable[[], Readings], settings: Settings) -> Json: ...


class Recorder:
    accounting: MemoryAccounting  # once the model is loaded

    def __init__(self, settings: Settings, monitor: Monitor, form: RecordForm) -> None:
        self.audit = AuditLog(settings.audit_log if settings.audit else None)
        self.metrics = Metrics(shows_keys=not settings.public_metrics)
        self._open: dict[int, Trace] = {}
        self._settings = settings
        self._form = form
        self._readings = partial(Readings.of, monitor, {}, [], settings.gpu_memory_policy)
        self._ids = count(1)
        self._model: Json = {"model": "", "model_arch": ""}

    def server_started(self, accounting: MemoryAccounting, port: int) -> None:
        self.accounting = accounting
        server = accounting.server
        self._readings = partial(accounting.now)
        self._model = {"model": server.name, "model_arch": server.architecture}
        ours = {"version": find_version(), "backend": server.backend}
        self._write("server_start", None, lambda: ours | self._form.server_start(accounting, port))

    def arrived(self, endpoint: str, caller: Caller) -> Trace:
        trace = Trace(id=next(self._ids), endpoint=endpoint, caller=caller)
        self._open[trace.id] = trace
        return trace

    def began(self, trace: Trace, asked: Asked) -> None:
        trace.asked = asked
        fields = partial(self._form.request_begin, self.accounting, asked)
        self._write("request_begin", trace, fields)

    def admitted(self, trace: Trace) -> None:
        trace.admission = moment = self.accounting.moment()
        fields = partial(self._form.request_memory_admitted, self.accounting, trace, moment)
        self._write("request_memory_admitted", trace, lambda: _waiting(trace) | fields())

    def wrote(self, trace: Trace, choice: ChoiceTrace, raw: str) -> None:
        choice.raw_chars = len(raw)
        if self._settings.log_raw:
            stderr().write(f"[raw] request {trace.id}: {json.dumps(raw)}")

    def closed(self, trace: Trace, error: RequestError | None = None) -> None:
        """Writes a request's closing record. Later calls for it do nothing."""
        if not self._open.pop(trace.id, None):
            return
        trace.closed_at = trace.closed_at or time.monotonic()
        trace.error = error.message if error else ""
        _count_tokens(self.metrics, trace)
        _count(self.metrics, trace, error)
        if error:
            self._write("request_error", trace, partial(self._failure, trace, error))
        else:
            self._write("generation_complete", trace, partial(self._success, trace))

    def count_running(self) -> None:
        """Adds the tokens of unfinished replies to the metrics, or a busy server looks idle."""
        for trace in self._open.values():
            _count_tokens(self.metrics, trace)

    async def settle(self) -> None:
        """At the very end: closes what is still open, such as uploads, and waits for the file."""
        for trace in list(self._open.values()):
            self.closed(trace, Draining("the server is shutting down"))
        await asyncio.to_thread(self.audit.flush)

    def _failure(self, trace: Trace, error: RequestError) -> Json:
        outcome = {"error": error.message, "cause": error.code, "param": error.param}
        readings = self._form.request_error(self._readings())
        return outcome | error.numbers | _account(trace) | readings

    def _success(self, trace: Trace) -> Json:
        assert trace.asked and trace.admission, "only an admitted request can succeed"
        outcome = {
            "success": True,
            "finish_reason": trace.choices[0].finish_reason,
            "choices": len(trace.choices),
            "seed": trace.seed,
        }
        fields = self._form.generation_complete(
            self.accounting, trace, trace.asked, trace.admission
        )
        return outcome | _account(trace) | fields

    def _write(self, event: str, trace: Trace | None, fields: Callable[[], Json]) -> None:
        """Writes a record. With `--no-audit` its fields are not even gathered."""
        if not self._settings.audit:
            return
        record = self._model | (_who(trace) if trace else {}) | fields()
        self.audit.write(event, record | self._form.every_record(self._readings, self._settings))


def _who(trace: Trace) -> Json:
    caller = trace.caller
    return {
        "request_id": trace.id,
        "endpoint": trace.endpoint,
        "x_request_id": caller.x_request_id,
        "user_agent": caller.user_agent,
        "retry_count": caller.retry_count,
        "api_key": caller.key and caller.key.name,
    }


def _count_tokens(metrics: Metrics, trace: Trace) -> None:
    written = trace.output_tokens - trace.counted_tokens
    metrics.generated_tokens.inc(written)
    if key := trace.caller.key:
        metrics.key_tokens.labels(key.name, "generated").inc(written)
    trace.counted_tokens = trace.output_tokens


def _count(metrics: Metrics, trace: Trace, error: RequestError | None) -> None:
    key = trace.caller.key
    if key:
        metrics.key_requests.labels(key.name).inc()
    if isinstance(error, ClientLeft):
        metrics.requests.labels("cancelled").inc()
    elif error and not trace.admission:
        metrics.rejections.labels(error.code).inc()
        return
    else:
        metrics.requests.labels("error" if error else trace.choices[0].finish_reason).inc()
    steps = trace.stats.steps
    if trace.admission:
        metrics.prompt_tokens.inc(trace.prompt_tokens)
        metrics.cached_tokens.inc(trace.cached_tokens)
        if key:
            metrics.key_tokens.labels(key.name, "prompt").inc(trace.prompt_tokens)
            metrics.key_tokens.labels(key.name, "cached").inc(trace.cached_tokens)
        metrics.prefill_seconds.inc(trace.stats.prefill_seconds)
        metrics.denoising_seconds.inc(trace.stats.denoising_seconds)
        metrics.steps.inc(steps)
        metrics.canvas_retries.inc(trace.stats.retries)
        metrics.queue_time.observe(trace.queue_seconds)
    if trace.first_text_seconds is not None:
        metrics.first_token.observe(trace.first_text_seconds)
    if not error:
        metrics.latency.observe(trace.seconds)
        metrics.batch_size.observe(trace.stats.batch_size)
        if trace.asked and trace.asked.preset:  # a decision writes no tokens
            metrics.tokens_a_step.observe(trace.output_tokens / max(steps, 1))


def _waiting(trace: Trace) -> Json:
    tickets = [choice.ticket for choice in trace.choices]
    return {
        "queue_place": tickets[0].place if tickets and tickets[0].number else None,
        "waited_for": sorted({obstacle for ticket in tickets for obstacle in ticket.waited_for}),
    }


def _account(trace: Trace) -> Json:
    """Where the time went, whatever the outcome."""
    stats = trace.stats
    return {
        **_waiting(trace),
        "preset": trace.asked and trace.asked.preset,
        "steps": stats.steps,
        "canvas_retries": stats.retries,
        "batch_size": round(stats.batch_size, 2),
        "prompt_tokens": trace.prompt_tokens if trace.admission else 0,
        "cached_tokens": trace.cached_tokens,
        "output_tokens": trace.output_tokens,
        "context_growths": sum(choice.growths for choice in trace.choices),
        "pauses": sum(choice.pauses for choice in trace.choices),
        "timing_s": {
            "tokenize": trace.tokenising_seconds,
            "queue": trace.queue_seconds,
            "context_pool_wait": 0.0,  # it is part of the time in the queue
            "paused": sum(choice.paused_seconds for choice in trace.choices),
            "context": stats.context_seconds,
            "encoding": stats.prefill_seconds,
            "denoising": stats.denoising_seconds,
            "generation": trace.generation_seconds,
            "first_text": trace.first_text_seconds,
            "total": trace.seconds,
        },
    }
