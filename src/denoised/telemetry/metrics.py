"""Prometheus metrics. Requests feed them as they close; memory is read at each scrape."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from denoised.telemetry.accounting import MemoryAccounting

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKENS_A_STEP = (0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_BATCH_SIZES = (1, 1.5, 2, 3, 4, 6, 8, 12, 16)
# A series that appears with its first event has no increase, so alerts would miss that event.
_USUAL_ENDS = ("stop", "length", "tool_calls", "cancelled", "error")
_USUAL_CAUSES = ("queue_full", "queue_timeout", "memory_limit_exceeded", "context_length_exceeded")


@dataclass(frozen=True)
class _Scrape:
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


class Metrics:
    def __init__(self, *, shows_keys: bool) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="denoised", registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(
                name, meaning, namespace="denoised", registry=registry, buckets=buckets
            )

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of admitted requests.")
        self.cached_tokens = counter("cached_tokens", "Those that came from the prompt cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens written, without padding.")
        self.steps = counter("steps", "Denoising steps.")
        self.canvas_retries = counter("canvas_retries", "Empty first canvases, denoised again.")
        self.requests = counter("requests", "Requests that ended, unless refused.", "finish_reason")
        self.rejections = counter("rejections", "Requests refused before admission.", "cause")
        self.prefill_seconds = counter("prefill_seconds", "Time spent on prompts.")
        self.denoising_seconds = counter("denoising_seconds", "Time spent on replies.")
        self.key_requests = counter("key_requests", "Requests, by API key.", "key")
        self.key_tokens = counter("key_tokens", "Tokens, by API key.", "key", "kind")
        if not shows_keys:
            registry.unregister(self.key_requests)
            registry.unregister(self.key_tokens)
        self.queue_time = histogram(
            "queue_time_seconds", "Time in the queue, of admitted requests."
        )
        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first text."
        )
        self.latency = histogram("request_latency_seconds", "From arrival to a finished reply.")
        self.tokens_a_step = histogram(
            "tokens_per_step", "Of each finished request.", _TOKENS_A_STEP
        )
        self.batch_size = histogram(
            "batch_size", "Requests a step: the mean of each finished request.", _BATCH_SIZES
        )
        for reason in _USUAL_ENDS:
            self.requests.labels(reason)
        for cause in _USUAL_CAUSES:
            self.rejections.labels(cause)

    def render(self, current: Iterable[Metric]) -> bytes:
        metrics = [*self._registry.collect(), *current]
        return generate_latest(_Scrape([*metrics, *_as_llama_server(metrics)]))


def _as_llama_server(metrics: list[Metric]) -> Iterator[Metric]:
    """Repeats some of the metrics under the names that llama-server's dashboards read."""
    found = {
        metric.name.removeprefix("denoised_"): metric.samples[0].value
        for metric in metrics
        if metric.samples
    }
    for name, meaning, value in (
        ("prompt_tokens", "Prefilled.", found["prompt_tokens"] - found["cached_tokens"]),
        ("prompt_tokens_cached", "From the prompt cache.", found["cached_tokens"]),
        ("prompt_seconds", "Time spent on prompts.", found["prefill_seconds"]),
        ("tokens_predicted", "Tokens written.", found["generated_tokens"]),
        ("tokens_predicted_seconds", "Time spent on replies.", found["denoising_seconds"]),
        ("n_decode", "Denoising steps.", found["steps"]),
    ):
        yield CounterMetricFamily(f"llamacpp:{name}", meaning, value)
    for name, ours in ("processing", "running"), ("deferred", "waiting"):
        value = found.get(f"requests_{ours}", 0)
        yield GaugeMetricFamily(f"llamacpp:requests_{name}", f"Requests that are {ours}.", value)


def gauges(
    accounting: MemoryAccounting | None, lost_records: int, restarts: int, *, healthy: bool
) -> Iterator[Metric]:
    yield GaugeMetricFamily("denoised_healthy", "1 when /health answers 200.", healthy)
    yield CounterMetricFamily("denoised_audit_records_lost", "Records not written.", lost_records)
    if not accounting:
        return
    gate = accounting.gate
    queue = accounting.queue
    yield GaugeMetricFamily("denoised_requests_running", "Admitted.", len(gate.running))
    yield GaugeMetricFamily("denoised_requests_waiting", "In the queue.", len(gate.waiting))
    paused = sum(ticket.is_paused for ticket in gate.tickets)
    yield GaugeMetricFamily("denoised_requests_paused", "Admitted, but short of memory.", paused)
    yield CounterMetricFamily("denoised_pauses", "Pauses for lack of memory.", queue.pauses)
    yield CounterMetricFamily("denoised_context_growths", "Moves to a larger one.", queue.growths)
    yield CounterMetricFamily("denoised_pool_hits", "Given a warm context.", queue.pool_hits)
    yield CounterMetricFamily("denoised_pool_misses", "Given a fresh context.", queue.pool_misses)
    yield CounterMetricFamily("denoised_engine_restarts", "Restarts.", restarts)
    yield _memory(accounting)
    # Routers read these, under vLLM's names.
    usage = _usage(accounting)
    for name, meaning, value in (
        ("num_requests_running", "Admitted.", len(gate.running)),
        ("num_requests_waiting", "In the queue.", len(gate.waiting)),
        ("kv_cache_usage_perc", "The share in use of the memory budget, from 0 to 1.", usage),
    ):
        alias = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name"])
        alias.add_metric([accounting.server.name], value)
        yield alias


def _memory(accounting: MemoryAccounting) -> Metric:
    budget = accounting.budget
    free = {name: reading.free for name, reading in accounting.monitor.readings().items()}
    kinds = {
        "limit": budget.limits,
        "model": budget.model,
        "pool": budget.pool,
        "prompt_cache": accounting.cache,
        "requests": accounting.gate.books.reserved,
    }
    metric = GaugeMetricFamily("denoised_memory_bytes", "By device.", labels=["device", "kind"])
    for device in budget.totals:
        for kind, sizes in kinds.items():
            metric.add_metric([device, kind], sizes[device])
        if device in free:
            metric.add_metric([device, "free"], free[device])
    return metric


def _usage(accounting: MemoryAccounting) -> float:
    """Returns the share in use of the memory budget, or of a strict pool if that is fuller."""
    gate = accounting.gate
    shares = [gate.books.reserved[name] / size for name, size in gate.rules.budget.items() if size]
    if accounting.budget.settings.context_pool_strict:
        shares.append(1 - gate.books.free_contexts / gate.rules.pool_size)
    return max(shares, default=0.0)
