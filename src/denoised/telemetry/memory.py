"""What `/memory` says of the room that is left, and of who holds the rest."""

import time
from typing import Any

from denoised.admission.budget import how_many_fit
from denoised.admission.room import CONCURRENCY, WARM_CONTEXTS, Room
from denoised.admission.tickets import Obstacle, State, Ticket
from denoised.host.footprint import HOST, MIB, Bytes, fits_in
from denoised.telemetry.accounting import MemoryAccounting

Json = dict[str, Any]


def sized(name: str, size: int, suffix: str = "") -> Json:
    return {f"{name}_bytes{suffix}": size, f"{name}_mib{suffix}": size / MIB}


def memory_report(accounting: MemoryAccounting, lost_records: int) -> Json:
    gate = accounting.gate
    room = gate.free_memory()
    spare = gate.spare()
    counts = _requests_by_limit(accounting, spare)
    binding = min(counts, key=counts.__getitem__)
    return {
        "status": "ok",
        **sized("free_budget", accounting.budget.of_primary(room)),
        "default_requests_that_fit": counts[binding],
        "largest_context_now": _largest_context(accounting, spare),
        "binding_limit": binding,
        "running": [_entry(accounting, ticket) for ticket in gate.running],
        "queued": [_entry(accounting, ticket) for ticket in gate.waiting],
        "paused_requests": sum(ticket.is_paused for ticket in gate.tickets),
        "pauses": accounting.queue.pauses,
        "context_growths": accounting.queue.growths,
        "devices": _devices(accounting, room),
        "backend": accounting.server.backend,
        "audit_records_lost": lost_records,
        **sized("grammar_index", accounting.budget.grammar_index[HOST]),
        **sized("prompt_cache", accounting.cache[HOST]),
        **sized("prompt_cache_limit", gate.cache_room()),
    }


def _requests_by_limit(accounting: MemoryAccounting, spare: Room) -> dict[Obstacle, int]:
    if not accounting.gate.open:
        return {"engine": 0}
    server = accounting.server
    has_prefill = server.parameters.shape.has_prefill
    return how_many_fit(accounting.budget, spare, has_prefill=has_prefill, longest=server.longest)


def _largest_context(accounting: MemoryAccounting, spare: Room) -> int:
    budget = accounting.budget
    if not accounting.gate.open or spare.get(CONCURRENCY) == 0:
        return 0
    memory = spare.least_memory()
    warm = budget.warm_tokens if spare.get(WARM_CONTEXTS) and fits_in(budget.base, memory) else 0
    if budget.settings.context_pool_strict:
        return warm
    return max(warm, budget.largest_fresh(memory, accounting.server.longest))


def _entry(accounting: MemoryAccounting, ticket: Ticket) -> Json:
    is_queued = ticket.state is State.QUEUED
    cost = ticket.need.least if is_queued else ticket.cost
    return {
        "request_id": ticket.request_id,
        "age_s": round(time.monotonic() - ticket.arrived_at, 3),
        **sized("cost", accounting.budget.of_primary(cost)),
        "pooled": ticket.need.warm is not None if is_queued else ticket.pooled,
        "paused": ticket.is_paused,
        "waits_for": ticket.waits_for,
    }


def _devices(accounting: MemoryAccounting, room: Bytes) -> list[Json]:
    budget = accounting.budget
    readings = accounting.monitor.readings()
    return [
        {
            "name": name,
            "source": readings[name].source if name in readings else None,
            "total_bytes": total,
            "free_bytes": readings[name].free if name in readings else None,
            "limit_bytes": budget.limits[name],
            "model_bytes": budget.model[name],
            "pool_bytes": budget.pool[name],
            "projector_bytes": budget.footprint.images.weights[name],
            "image_buffer_bytes": budget.footprint.images.buffers[name],
            "cache_bytes": accounting.cache[name],
            "active_bytes": accounting.gate.books.reserved[name],
            "free_budget_bytes": room[name],
        }
        for name, total in budget.totals.items()
    ]
