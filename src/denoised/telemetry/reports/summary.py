"""Audit records in the default, summary form."""

from denoised.host.footprint import MIB
from denoised.telemetry.reports.memory import MemoryAccounting
from denoised.telemetry.reports.readings import Json, Readings
from denoised.telemetry.trace import Asked, Moment, Trace


def server_facts(accounting: MemoryAccounting, port: int) -> Json:
    server, settings = accounting.server, accounting.settings
    return {
        "host": settings.host,
        "port": port,
        "model_name": server.name,
        "model_arch": server.architecture,
        "model_path": server.path,
        "canvas_length": server.decoding.canvas_length,
        "default_max_tokens": max(settings.max_tokens or 0, 0) or server.usual_limit,
        "max_concurrent_requests": accounting.gate.rules.max_running,
        "http_worker_threads": settings.http_worker_threads,
    }


def request_facts(asked: Asked) -> Json:
    allocation = asked.allocation
    return {
        "max_tokens": asked.max_tokens,
        "temperature": asked.temperature,
        "stream": asked.stream,
        "processing_tokens": allocation.processing_tokens,
        "n_ctx": allocation.n_ctx,
        "n_batch": allocation.n_batch,
        "n_ubatch": allocation.n_ubatch,
        "ctx_headroom_tokens": allocation.headroom,
    }


def cost_of(accounting: MemoryAccounting, trace: Trace) -> int:
    return sum(accounting.budget.of_primary(choice.size.cost) for choice in trace.choices)


def pool_number(trace: Trace) -> int:
    """Counted from 1; -1 for a fresh context."""
    index = trace.choices[0].slot
    return -1 if index is None else index + 1


def rate(count: int, seconds: float) -> float:
    return count / seconds if seconds else 0.0


def server_start(accounting: MemoryAccounting, port: int) -> Json:
    return {
        "server": server_facts(accounting, port),
        "memory": {
            "model_mib": accounting.model / MIB,
            **_limits(accounting),
            **accounting.at_start.brief_gpu(),
            "gpu_available_mib_at_start": accounting.at_start.gpu.free / MIB,
        },
    }


def request_begin(accounting: MemoryAccounting, asked: Asked) -> Json:
    return {"request": request_facts(asked)}


def request_memory_admitted(accounting: MemoryAccounting, trace: Trace, then: Moment) -> Json:
    return {
        "queue": {
            "ticket": trace.choices[0].ticket.number,
            "wait_ms": int(1000 * trace.queue_seconds),
            "active_requests": then.running,
            "queued_requests": then.waiting,
        },
        "memory": {
            "request_est_mib": cost_of(accounting, trace) / MIB,
            "active_mib_after_admit": then.reserved / MIB,
            "queued_mib_after_admit": then.waiting_bytes / MIB,
            "system_available_mib_at_admit": then.host_free / MIB,
            "gpu_available_mib_at_admit": then.gpu_free / MIB,
        },
    }


def generation_complete(accounting: MemoryAccounting, trace: Trace, then: Moment) -> Json:
    size, generation = trace.choices[0].size, trace.generation_seconds
    return {
        "tokens": {
            "prompt": trace.prompt_tokens,
            "requested": trace.choices[0].max_tokens,
            "output": trace.output_tokens,
            "canvas_processed": trace.stats.positions,
        },
        "speed": {
            "output_tps_total": rate(trace.output_tokens, trace.seconds),
            "output_tps_generation": rate(trace.output_tokens, generation),
            "canvas_tps_generation": rate(trace.stats.positions, generation),
        },
        "allocation": {
            "n_ctx": size.n_ctx,
            "n_batch": size.n_batch,
            "n_ubatch": size.n_ubatch,
            "blocks": trace.blocks_requested,
            "canvas_length": trace.facts.canvas_length,
            "request_est_mib": cost_of(accounting, trace) / MIB,
            "model_mib": accounting.model / MIB,
            "context_reused": size.pooled,
            "context_pool_slot": pool_number(trace),
            "context_pool_mib": accounting.pool / MIB,
        },
        "queue": {
            "ticket": trace.choices[0].ticket.number,
            "active_after_admit": then.running,
            "queued_after_admit": then.waiting,
            "active_mib_after_admit": then.reserved / MIB,
            "active_mib_after_release": accounting.reserved / MIB,
        },
        "memory": accounting.now().brief() | _limits(accounting),
    }


def request_error(readings: Readings) -> Json:
    return {"memory": readings.brief()}


def _limits(accounting: MemoryAccounting) -> Json:
    return {
        "memory_limit_mib": accounting.limit / MIB,
        "safety_margin_mib": accounting.budget.margin / MIB,
    }
