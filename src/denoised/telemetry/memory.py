"""What `/memory` says of the room that is left, and of who holds the rest."""

import time
from typing import Any

from denoised.admission.budget import how_many_fit
from denoised.admission.gate import Obstacle, Ticket, fits_in
from denoised.host.footprint import HOST, MIB, Bytes
from denoised.telemetry.accounting import MemoryAccounting

Json = dict[str, Any]


def sized(name: str, size: int, suffix: str = "") -> Json:
    return {f"{name}_bytes{suffix}": size, f"{name}_mib{suffix}": size / MIB}


def memory_report(accounting: MemoryAccounting, lost_records: int) -> Json:
    gate = accounting.gate
    room = gate.room()
    counts = how_many_fit(accounting.budget, gate)
    binding = min(counts, key=counts.__getitem__)
    return {
        "status": "ok",
        **sized("free_budget", accounting.budget.of_primary(room)),
        "default_requests_that_fit": counts[binding],
        "largest_context_now": _largest_context(accounting, room, counts),
        "binding_limit": binding,
        "running": [_entry(accounting, ticket) for ticket in gate.running],
        "queued": [_entry(accounting, ticket) for ticket in gate.waiting],
        "devices": _devices(accounting, room),
        "backend": accounting.server.backend,
        "audit_records_lost": lost_records,
        **sized("grammar_index", accounting.budget.grammar_index[HOST]),
        **sized("prompt_cache", accounting.cache[HOST]),
        **sized("prompt_cache_limit", gate.cache_room()),
    }


def _largest_context(accounting: MemoryAccounting, room: Bytes, counts: dict[Obstacle, int]) -> int:
    gate = accounting.gate
    budget = accounting.budget
    if gate.is_held_back or 0 in (counts.get("engine"), counts.get("concurrency")):
        return 0
    pooled = budget.warm_tokens
    fresh = budget.largest_fresh(room, accounting.server.longest)
    if fresh > pooled:
        return fresh
    return pooled if gate.free_contexts and fits_in(budget.base, room) else 0


def _entry(accounting: MemoryAccounting, ticket: Ticket) -> Json:
    return {
        "request_id": ticket.request_id,
        "age_s": round(time.monotonic() - ticket.arrived_at, 3),
        **sized("cost", accounting.budget.of_primary(ticket.cost)),
        "pooled": ticket.pooled,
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
            "cache_bytes": accounting.cache[name],
            "active_bytes": accounting.gate.reserved[name],
            "free_budget_bytes": room[name],
        }
        for name, total in budget.totals.items()
    ]
