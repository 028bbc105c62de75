"""The memory accounting as flat keys, for `/memory` and for the full form of audit records."""

from denoised.predecessor.readings import adapter, gpu_use, os_memory
from denoised.telemetry.accounting import MemoryAccounting
from denoised.telemetry.memory import Json, sized


def costs(accounting: MemoryAccounting) -> Json:
    budget = accounting.budget
    tokens = budget.pool_tokens
    doubling = budget.fresh_cost(2 * tokens, 2 * tokens) - budget.fresh_cost(tokens, tokens)
    return {
        **sized("model_memory", accounting.model),
        **sized("memory_limit", accounting.limit),
        **sized("memory_safety_margin", budget.margin),
        "bytes_per_token": budget.of_primary(doubling) // tokens,
        **sized("request_base_memory", budget.of_primary(budget.base)),
        "gpu_dynamic_memory_guard": accounting.settings.gpu_memory_guard,
        "memory_limit_auto_detected": not accounting.settings.memory_limit_mb,
    }


def pool_shape(accounting: MemoryAccounting) -> Json:
    n_batch = accounting.settings.context_pool_n_batch or accounting.budget.pool_tokens
    return {
        "context_pool_size": accounting.budget.pool_size,
        "context_pool_n_ctx": accounting.budget.pool_tokens,
        "context_pool_n_batch": n_batch,
        "context_pool_n_ubatch": accounting.settings.context_pool_n_ubatch or n_batch,
        **sized("context_pool_memory", accounting.pool),
    }


def policies(accounting: MemoryAccounting) -> Json:
    settings = accounting.settings
    return {
        "max_concurrent_requests": max(settings.max_concurrent, 0),
        "fifo_queue": settings.fifo_queue,
        "max_queue_requests": settings.max_queue_requests,
        **sized("max_queue_memory", accounting.gate.rules.max_waiting_bytes),
        "serialize_context_creation": settings.serialize_context_creation,
        "serialize_generation": settings.serialize_generation,
        "post_context_memory_check": settings.post_context_memory_check,
        "http_worker_threads": settings.http_worker_threads,
        "context_pool_strict": settings.context_pool_strict,
        "context_pool_clear_on_release": settings.context_pool_clear,
    }


def memory_keys(accounting: MemoryAccounting) -> Json:
    gate = accounting.gate
    queue = accounting.queue
    budget = accounting.budget
    now = accounting.now()
    tracked = budget.of_primary(budget.loaded + accounting.cache) + accounting.reserved
    return {
        **costs(accounting),
        **sized("active_request_memory", accounting.reserved),
        **sized("peak_request_memory", budget.of_primary(queue.peak_reserved)),
        **sized("queued_request_memory", accounting.waiting_bytes),
        **sized("peak_queued_request_memory", budget.of_primary(queue.peak_waiting)),
        **sized("tracked_total_with_safety", tracked + budget.margin),
        "active_requests": len(gate.running),
        "queued_requests": len(gate.waiting),
        "queue_depth": len(gate.waiting),
        "next_queue_ticket": gate.next_number,
        **policies(accounting),
        **pool_shape(accounting),
        "context_pool_available": gate.books.free_contexts,
        "active_pooled_contexts": budget.pool_size - gate.books.free_contexts,
        "context_pool_reuses": queue.pool_hits,
        "context_pool_misses": queue.pool_misses,
        **os_memory(now),
        **adapter(now),
        **gpu_use(accounting.at_start, "_at_start"),
        **gpu_use(now, "_now"),
    }
