"""The memory accounting as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from denoised.serving.reports.accounting import MemoryAccounting


def gauges(
    accounting: MemoryAccounting | None, lost_records: int, restarts: int, *, healthy: bool
) -> Iterator[Metric]:
    yield GaugeMetricFamily("denoised_healthy", "1 when /health answers 200.", healthy)
    yield CounterMetricFamily("denoised_audit_records_lost", "Records not written.", lost_records)
    if not accounting:
        return
    gate, queue = accounting.gate, accounting.queue
    yield GaugeMetricFamily("denoised_requests_running", "Admitted.", len(gate.running))
    yield GaugeMetricFamily("denoised_requests_waiting", "In the queue.", len(gate.waiting))
    yield CounterMetricFamily("denoised_pool_hits", "Given a warm context.", queue.pool_hits)
    yield CounterMetricFamily("denoised_pool_misses", "Too long for one.", queue.pool_misses)
    yield CounterMetricFamily("denoised_engine_restarts", "Restarts.", restarts)
    yield _memory(accounting)
    # Routers read these, under vLLM's names.
    usage = _usage(accounting)
    for name, meaning, value in (
        ("num_requests_running", "Admitted.", len(gate.running)),
        ("num_requests_waiting", "In the queue.", len(gate.waiting)),
        ("kv_cache_usage_perc", "The share in use of the pool or budget, from 0 to 1.", usage),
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
        "requests": accounting.gate.reserved,
    }
    metric = GaugeMetricFamily("denoised_memory_bytes", "By device.", labels=["device", "kind"])
    for device in budget.totals:
        for kind, sizes in kinds.items():
            metric.add_metric([device, kind], sizes[device])
        if device in free:
            metric.add_metric([device, "free"], free[device])
    return metric


def _usage(accounting: MemoryAccounting) -> float:
    """Of whichever is fuller."""
    gate = accounting.gate
    shares = [gate.reserved[name] / size for name, size in gate.rules.budget.items() if size]
    if gate.rules.pool_size:
        shares.append(1 - len(gate.free_contexts) / gate.rules.pool_size)
    return max(shares, default=0.0)
