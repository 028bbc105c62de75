"""GET /memory: first what an operator wants at a glance, then the books."""

import time

from denoised.admission.capacity import how_many_fit
from denoised.admission.gate import Obstacle, Ticket
from denoised.footprint import HOST, Bytes
from denoised.serving.reports.books import Books
from denoised.serving.reports.readings import Json, sized


def memory_report(books: Books, lost_records: int) -> Json:
    gate = books.gate
    room = gate.room()
    counts = how_many_fit(books.budget, gate)
    binding = min(counts, key=counts.__getitem__)
    return {
        "status": "ok",
        **sized("free_budget", books.budget.of_primary(room)),
        "default_requests_that_fit": counts[binding],
        "largest_context_now": _largest_context(books, room, counts),
        "binding_limit": binding,
        "running": [_entry(books, ticket) for ticket in gate.running],
        "queued": [_entry(books, ticket) for ticket in gate.waiting],
        "devices": _devices(books, room),
        "backend": books.station.planned.backend,
        "audit_records_lost": lost_records,
        **sized("prompt_cache", books.cache[HOST]),
        **sized("prompt_cache_limit", books.station.cache_room),
        **books.flat(),
    }


def _largest_context(books: Books, room: Bytes, counts: dict[Obstacle, int]) -> int:
    gate, budget = books.gate, books.budget
    if gate.is_held_back or 0 in (counts.get("engine"), counts.get("concurrency")):
        return 0
    pooled = budget.warm_tokens
    fresh = budget.largest_fresh(room, books.station.sizer.longest)
    if fresh > pooled:
        return fresh
    return pooled if gate.free_slots and not budget.base - room else 0


def _entry(books: Books, ticket: Ticket) -> Json:
    return {
        "request_id": ticket.request_id,
        "age_s": round(time.monotonic() - ticket.arrived_at, 3),
        **sized("cost", books.budget.of_primary(ticket.cost)),
        "pooled": ticket.pooled,
        "waits_for": ticket.waits_for,
    }


def _devices(books: Books, room: Bytes) -> list[Json]:
    budget, readings = books.budget, books.monitor.readings()
    return [
        {
            "name": name,
            "source": readings[name].source if name in readings else None,
            "total_bytes": total,
            "free_bytes": readings[name].free if name in readings else None,
            "limit_bytes": budget.limits[name],
            "model_bytes": budget.model[name],
            "pool_bytes": budget.pool[name],
            "cache_bytes": books.cache[name],
            "active_bytes": books.gate.booked[name],
            "free_budget_bytes": room[name],
        }
        for name, total in budget.totals.items()
    ]
