"""Audit records in the form of `--audit-full`."""

from collections.abc import Callable

from denoised.predecessor.memory import costs, memory_keys, policies, pool_shape
from denoised.predecessor.readings import adapter, gpu_use, os_memory, pressure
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
from denoised.telemetry.memory import Json, sized
from denoised.telemetry.readings import Readings
from denoised.telemetry.trace import Asked, Moment, Trace


def server_start(accounting: MemoryAccounting, port: int) -> Json:
    settings = accounting.settings
    at_start = accounting.at_start
    return {
        **server_facts(accounting, port),
        **_engine(accounting, SamplerFacts.of(accounting.server.parameters)),
        "stream_chunk_chars": settings.stream_chunk_chars,
        "default_processing_tokens": settings.processing_tokens,
        "ctx_headroom_tokens": settings.ctx_headroom_tokens,
        "default_n_ctx": settings.n_ctx,
        "default_n_batch": settings.n_batch,
        "default_n_ubatch": settings.n_ubatch,
        "queue_timeout_ms": settings.queue_timeout_ms,
        "audit_summary": False,
        "audit_memory_pressure": settings.audit_memory_pressure,
        **pool_shape(accounting),
        **costs(accounting),
        **policies(accounting),
        **os_memory(at_start),
        **adapter(at_start),
        **gpu_use(at_start, "_at_start"),
        **sized("gpu_budget", at_start.gpu.total),
    }


def request_begin(accounting: MemoryAccounting, asked: Asked) -> Json:
    return request_facts(asked) | {"scheduler": memory_keys(accounting)}


def request_memory_admitted(accounting: MemoryAccounting, trace: Trace, then: Moment) -> Json:
    waited = {"queue_wait_ms": int(1000 * trace.queue_seconds)}
    return _admission(accounting, trace, then) | waited | {"memory": memory_keys(accounting)}


def generation_complete(
    accounting: MemoryAccounting, trace: Trace, asked: Asked, then: Moment
) -> Json:
    size = trace.choices[0].size
    sampler = SamplerFacts.of(asked.parameters)
    now = accounting.now()
    total = trace.seconds
    generation = trace.generation_seconds
    raw_chars = sum(choice.raw_chars for choice in trace.choices)
    clean_chars = sum(choice.clean_chars for choice in trace.choices)
    after_release = {}
    if accounting.settings.audit_memory_pressure:
        after_release["memory_pressure_after_release"] = pressure(now)
    return {
        "config": {
            "temperature": sampler.temperature,
            "top_p": sampler.top_p,
            "top_k": sampler.top_k,
            "seed": trace.seed,
            "eb_max_denoising_steps": sampler.canvas_steps,
            "stream_requested": asked.stream,
            "context_pool_size": accounting.budget.pool_size,
            **_engine(accounting, sampler),
            **policies(accounting),
        },
        "tokens": {
            "prompt_tokens": trace.prompt_tokens,
            "requested_max_tokens": trace.choices[0].max_tokens,
            "processing_tokens_requested": asked.size_fields["processing_tokens"],
            "output_tokens": trace.output_tokens,
            "canvas_tokens_processed": trace.stats.positions,
        },
        "diffusion": {
            "canvas_mode": sampler.canvas_length > 0,
            "canvas_length": sampler.canvas_length,
            "blocks_requested": blocks_requested(trace, sampler),
            "blocks_completed": trace.stats.blocks if sampler.canvas_length else 1,
            "min_required_tokens": size.first,
            "ctx_headroom_tokens": asked.size_fields["ctx_headroom_tokens"],
            **allocated_sizes(trace, asked),
            "gpu_devices_seen": now.gpu_count,
        },
        "sizes": {"raw_chars": raw_chars, "clean_chars": clean_chars},
        "timings_seconds": {
            "queue_wait": trace.queue_seconds,
            "tokenize": trace.tokenising_seconds,
            "context_create": trace.stats.context_seconds,
            "diffusion_generate": generation,
            "detokenize_and_clean": sum(choice.parsing_seconds for choice in trace.choices),
            "total_request": total,
            # All waiting happens in the one queue.
            "context_init_lock_wait": 0.0,
            "context_pool_wait": 0.0,
            "generation_lock_wait": 0.0,
        },
        "throughput": {
            "output_tokens_per_sec_total": rate(trace.output_tokens, total),
            "output_tokens_per_sec_generation_only": rate(trace.output_tokens, generation),
            "canvas_tokens_per_sec_total": rate(trace.stats.positions, total),
            "canvas_tokens_per_sec_generation_only": rate(trace.stats.positions, generation),
            "raw_chars_per_sec_total": rate(raw_chars, total),
            "clean_chars_per_sec_total": rate(clean_chars, total),
        },
        "memory": {
            **costs(accounting),
            **pool_shape(accounting),
            **_admission(accounting, trace, then),
            **sized("active_request_memory", accounting.reserved, "_after_release"),
            "context_reused": trace.choices[0].started_warm,
            "context_pool_slot_id": pool_number(trace),
            **sized("os_total_physical", now.host.total),
            **adapter(now),
            **sized("gpu_budget", accounting.at_start.gpu.total, "_at_start"),
            **after_release,
            "memory_status_after_release": memory_keys(accounting),
        },
    }


def request_error(readings: Readings) -> Json:
    return {}


def every_record(readings: Callable[[], Readings], settings: Settings) -> Json:
    return {"memory_pressure": pressure(readings())} if settings.audit_memory_pressure else {}


def _engine(accounting: MemoryAccounting, sampler: SamplerFacts) -> Json:
    server = accounting.server
    return {
        "n_gpu_layers": server.offloaded_layers,
        "n_threads": server.threads,
        "diffusion_steps": sampler.diffusion_steps,
        "streaming_enabled": accounting.settings.streaming,
    }


def _admission(accounting: MemoryAccounting, trace: Trace, then: Moment) -> Json:
    return {
        "queue_ticket": trace.choices[0].ticket.number,
        **sized("estimated_request_memory", cost_of(accounting, trace)),
        "active_requests_after_admit": then.running,
        "queued_requests_after_admit": then.waiting,
        **sized("active_request_memory", then.reserved, "_after_admit"),
        **sized("queued_request_memory", then.waiting_bytes, "_after_admit"),
        **sized("os_available_physical", then.host_free, "_at_admit"),
        **sized("gpu_available_budget", then.gpu_free, "_at_admit"),
    }
