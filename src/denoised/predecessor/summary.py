"""Audit records in the default, summary form."""

from collections.abc import Callable

from denoised.host.footprint import MIB
from denoised.predecessor.readings import brief, brief_gpu
from denoised.predecessor.sampler import SamplerFacts
from denoised.predecessor.shared_keys import (
    allocated_sizes,
    blocks_requested,
    cost_of,
    pool_number,
    rate,
    request_facts,
    server_facts,
)
from denoised.settings import Settings
from denoised.telemetry.accounting import MemoryAccounting
from denoised.telemetry.memory import Json
from denoised.telemetry.readings import Readings
from denoised.telemetry.trace import Asked, Moment, Trace


def server_start(accounting: MemoryAccounting, port: int) -> Json:
    return {
        "server": server_facts(accounting, port),
        "memory": {
            "model_mib": accounting.model / MIB,
            **_limits(accounting),
            **brief_gpu(accounting.at_start),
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


def generation_complete(
    accounting: MemoryAccounting, trace: Trace, asked: Asked, then: Moment
) -> Json:
    sampler = SamplerFacts.of(asked.parameters)
    generation = trace.generation_seconds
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
            **allocated_sizes(trace, asked),
            "blocks": blocks_requested(trace, sampler),
            "canvas_length": sampler.canvas_length,
            "request_est_mib": cost_of(accounting, trace) / MIB,
            "model_mib": accounting.model / MIB,
            "context_reused": trace.choices[0].started_warm,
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
        "memory": brief(accounting.now()) | _limits(accounting),
    }


def request_error(readings: Readings) -> Json:
    return {"memory": brief(readings)}


def every_record(readings: Callable[[], Readings], settings: Settings) -> Json:
    return {}


def _limits(accounting: MemoryAccounting) -> Json:
    return {
        "memory_limit_mib": accounting.limit / MIB,
        "safety_margin_mib": accounting.budget.margin / MIB,
    }
