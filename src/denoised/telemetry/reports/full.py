"""Audit records in the form of `--audit-full`."""

from denoised.decoding.method import AuditFacts
from denoised.telemetry.reports.memory import MemoryAccounting
from denoised.telemetry.reports.readings import Json, Readings, sized
from denoised.telemetry.reports.summary import (
    cost_of,
    pool_number,
    rate,
    request_facts,
    server_facts,
)
from denoised.telemetry.trace import Asked, Moment, Trace


def server_start(accounting: MemoryAccounting, port: int) -> Json:
    settings, at_start = accounting.settings, accounting.at_start
    return {
        **server_facts(accounting, port),
        **_engine(accounting, accounting.server.decoding),
        "stream_chunk_chars": settings.stream_chunk_chars,
        "default_processing_tokens": settings.processing_tokens,
        "ctx_headroom_tokens": settings.ctx_headroom_tokens,
        "default_n_ctx": settings.n_ctx,
        "default_n_batch": settings.n_batch,
        "default_n_ubatch": settings.n_ubatch,
        "queue_timeout_ms": settings.queue_timeout_ms,
        "audit_summary": False,
        "audit_memory_pressure": settings.audit_memory_pressure,
        **accounting.pool_shape(),
        **accounting.costs(),
        **accounting.policies(),
        **at_start.os_memory(),
        **at_start.adapter(),
        **at_start.gpu_use("_at_start"),
        **sized("gpu_budget", at_start.gpu.total),
    }


def request_begin(accounting: MemoryAccounting, asked: Asked) -> Json:
    return request_facts(asked) | {"scheduler": accounting.flat()}


def request_memory_admitted(accounting: MemoryAccounting, trace: Trace, then: Moment) -> Json:
    waited = {"queue_wait_ms": int(1000 * trace.queue_seconds)}
    return _admission(accounting, trace, then) | waited | {"memory": accounting.flat()}


def generation_complete(accounting: MemoryAccounting, trace: Trace, then: Moment) -> Json:
    size, facts, now = trace.choices[0].size, trace.facts, accounting.now()
    total, generation = trace.seconds, trace.generation_seconds
    raw_chars = sum(choice.raw_chars for choice in trace.choices)
    clean_chars = sum(choice.clean_chars for choice in trace.choices)
    asked = request_facts(trace.asked) if trace.asked else {}
    pressure = {"memory_pressure_after_release": now.pressure()}
    return {
        "config": {
            "temperature": facts.temperature,
            "top_p": facts.top_p,
            "top_k": facts.top_k,
            "seed": trace.seed,
            "eb_max_denoising_steps": facts.canvas_steps,
            "stream_requested": asked["stream"],
            "context_pool_size": accounting.budget.pool_size,
            **_engine(accounting, facts),
            **accounting.policies(),
        },
        "tokens": {
            "prompt_tokens": trace.prompt_tokens,
            "requested_max_tokens": trace.choices[0].max_tokens,
            "processing_tokens_requested": asked["processing_tokens"],
            "output_tokens": trace.output_tokens,
            "canvas_tokens_processed": trace.stats.positions,
        },
        "diffusion": {
            "canvas_mode": facts.canvas_length > 0,
            "canvas_length": facts.canvas_length,
            "blocks_requested": trace.blocks_requested,
            "blocks_completed": trace.stats.blocks if facts.canvas_length else 1,
            "min_required_tokens": size.needed,
            "ctx_headroom_tokens": asked["ctx_headroom_tokens"],
            "n_ctx": size.n_ctx,
            "n_batch": size.n_batch,
            "n_ubatch": size.n_ubatch,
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
            **accounting.costs(),
            **accounting.pool_shape(),
            **_admission(accounting, trace, then),
            **sized("active_request_memory", accounting.reserved, "_after_release"),
            "context_reused": size.pooled,
            "context_pool_slot_id": pool_number(trace),
            **sized("os_total_physical", now.host.total),
            **now.adapter(),
            **sized("gpu_budget", accounting.at_start.gpu.total, "_at_start"),
            **(pressure if accounting.settings.audit_memory_pressure else {}),
            "memory_status_after_release": accounting.flat(),
        },
    }


def request_error(readings: Readings) -> Json:
    return {}


def _engine(accounting: MemoryAccounting, facts: AuditFacts) -> Json:
    server = accounting.server
    return {
        "n_gpu_layers": server.offloaded_layers,
        "n_threads": server.threads,
        "diffusion_steps": facts.diffusion_steps,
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
