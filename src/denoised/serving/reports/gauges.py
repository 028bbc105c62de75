"""The books as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from denoised.serving.reports.books import Books


def gauges(books: Books | None, lost_records: int, *, healthy: bool) -> Iterator[Metric]:
    yield GaugeMetricFamily("denoised_healthy", "1 when /health answers 200.", healthy)
    yield CounterMetricFamily("denoised_audit_records_lost", "Records not written.", lost_records)
    if not books:
        return
    gate, station = books.gate, books.station
    yield GaugeMetricFamily("denoised_requests_running", "Admitted.", len(gate.running))
    yield GaugeMetricFamily("denoised_requests_waiting", "In the queue.", len(gate.waiting))
    yield CounterMetricFamily(
        "denoised_pool_hits", "Given a warm context.", station.queue.pool_hits
    )
    yield CounterMetricFamily(
        "denoised_pool_misses", "Too long for one.", station.queue.pool_misses
    )
    yield CounterMetricFamily("denoised_engine_restarts", "Restarts.", station.supervisor.restarts)
    yield _memory(books)
    # Routers read these, under vLLM's names.
    for name, meaning, value in (
        ("num_requests_running", "Admitted.", len(gate.running)),
        ("num_requests_waiting", "In the queue.", len(gate.waiting)),
        (
            "kv_cache_usage_perc",
            "The share in use of the pool or budget, from 0 to 1.",
            _usage(books),
        ),
    ):
        alias = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name"])
        alias.add_metric([station.model.name], value)
        yield alias


def _memory(books: Books) -> Metric:
    budget = books.budget
    free = {name: reading.free for name, reading in books.monitor.readings().items()}
    kinds = {
        "limit": budget.limits,
        "model": budget.model,
        "pool": budget.pool,
        "prompt_cache": books.cache,
        "requests": books.gate.booked,
    }
    metric = GaugeMetricFamily("denoised_memory_bytes", "By device.", labels=["device", "kind"])
    for device in budget.totals:
        for kind, sizes in kinds.items():
            metric.add_metric([device, kind], sizes[device])
        if device in free:
            metric.add_metric([device, "free"], free[device])
    return metric


def _usage(books: Books) -> float:
    """Of whichever is fuller."""
    gate = books.gate
    shares = [gate.booked[name] / size for name, size in gate.rules.budget.items() if size]
    if gate.rules.pool_size:
        shares.append(1 - len(gate.free_slots) / gate.rules.pool_size)
    return max(shares, default=0.0)
