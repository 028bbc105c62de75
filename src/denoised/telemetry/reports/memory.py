"""The memory accounting as flat keys, for GET /memory and for audit records."""

import time
from dataclasses import dataclass

from denoised.admission.budget import Budget, how_many_fit
from denoised.admission.gate import Obstacle, Reading, Ticket
from denoised.admission.monitor import Monitor
from denoised.admission.queue import Queue
from denoised.decoding.method import AuditFacts
from denoised.host.footprint import HOST, Bytes
from denoised.settings import Settings
from denoised.telemetry.reports.readings import Json, Readings, sized
from denoised.telemetry.trace import Moment


@dataclass(frozen=True, kw_only=True)
class ServerFacts:
    """What reports say of the loaded model."""

    name: str
    architecture: str
    path: str
    backend: str
    threads: int
    offloaded_layers: int
    longest: int  # of a prompt with its reply
    usual_limit: int  # on the output, where nobody set one; 0 is none
    decoding: AuditFacts


class MemoryAccounting:
    def __init__(
        self,
        settings: Settings,
        server: ServerFacts,
        budget: Budget,
        queue: Queue,
        monitor: Monitor,
        at_start: dict[str, Reading],
    ) -> None:
        self.settings, self.server, self.budget = settings, server, budget
        self.queue, self.gate, self.monitor = queue, queue.gate, monitor
        self.at_start = self._readings(at_start)
        sizes = budget.model, budget.pool, budget.limits
        self.model, self.pool, self.limit = map(budget.of_primary, sizes)

    def now(self) -> Readings:
        return self._readings(self.monitor.readings())

    def _readings(self, found: dict[str, Reading]) -> Readings:
        policy = self.settings.gpu_memory_policy
        return Readings.of(self.monitor, found, self.budget.primary, policy)

    @property
    def reserved(self) -> int:
        return self.budget.of_primary(self.gate.reserved)

    @property
    def cache(self) -> Bytes:
        return Bytes({HOST: self.monitor.cache_bytes})

    @property
    def waiting_bytes(self) -> int:
        return self.budget.of_primary(self.gate.waiting_costs)

    def moment(self) -> Moment:
        gate, now = self.gate, self.now()
        return Moment(
            at=time.monotonic(),
            running=len(gate.running),
            waiting=len(gate.waiting),
            reserved=self.reserved,
            waiting_bytes=self.waiting_bytes,
            host_free=now.host.free,
            gpu_free=now.gpu.free,
        )

    def costs(self) -> Json:
        budget, tokens = self.budget, self.budget.pool_tokens
        longer = budget.fresh_cost(2 * tokens, 2 * tokens) - budget.fresh_cost(tokens, tokens)
        return {
            **sized("model_memory", self.model),
            **sized("memory_limit", self.limit),
            **sized("memory_safety_margin", budget.margin),
            "bytes_per_token": budget.of_primary(longer) // tokens,
            **sized("request_base_memory", budget.of_primary(budget.base)),
            "gpu_dynamic_memory_guard": self.settings.gpu_memory_guard,
            "memory_limit_auto_detected": not self.settings.memory_limit_mb,
        }

    def pool_shape(self) -> Json:
        n_batch = self.settings.context_pool_n_batch or self.budget.pool_tokens
        return {
            "context_pool_size": self.budget.pool_size,
            "context_pool_n_ctx": self.budget.pool_tokens,
            "context_pool_n_batch": n_batch,
            "context_pool_n_ubatch": self.settings.context_pool_n_ubatch or n_batch,
            **sized("context_pool_memory", self.pool),
        }

    def policies(self) -> Json:
        settings = self.settings
        return {
            "max_concurrent_requests": max(settings.max_concurrent, 0),
            "fifo_queue": settings.fifo_queue,
            "max_queue_requests": settings.max_queue_requests,
            **sized("max_queue_memory", self.gate.rules.max_waiting_bytes),
            "serialize_context_creation": settings.serialize_context_creation,
            "serialize_generation": settings.serialize_generation,
            "post_context_memory_check": settings.post_context_memory_check,
            "http_worker_threads": settings.http_worker_threads,
            "context_pool_strict": settings.context_pool_strict,
            "context_pool_clear_on_release": settings.context_pool_clear,
        }

    def flat(self) -> Json:
        gate, queue, budget, now = self.gate, self.queue, self.budget, self.now()
        tracked = budget.of_primary(budget.loaded + self.cache) + self.reserved
        return {
            **self.costs(),
            **sized("active_request_memory", self.reserved),
            **sized("peak_request_memory", budget.of_primary(queue.peak_reserved)),
            **sized("queued_request_memory", self.waiting_bytes),
            **sized("peak_queued_request_memory", budget.of_primary(queue.peak_waiting)),
            **sized("tracked_total_with_safety", tracked + budget.margin),
            "active_requests": len(gate.running),
            "queued_requests": len(gate.waiting),
            "queue_depth": len(gate.waiting),
            "next_queue_ticket": gate.next_number,
            **self.policies(),
            **self.pool_shape(),
            "context_pool_available": gate.free_contexts,
            "active_pooled_contexts": budget.pool_size - gate.free_contexts,
            "context_pool_reuses": queue.pool_hits,
            "context_pool_misses": queue.pool_misses,
            **now.os_memory(),
            **now.adapter(),
            **self.at_start.gpu_use("_at_start"),
            **now.gpu_use("_now"),
        }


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
        **accounting.flat(),
    }


def _largest_context(accounting: MemoryAccounting, room: Bytes, counts: dict[Obstacle, int]) -> int:
    gate, budget = accounting.gate, accounting.budget
    if gate.is_held_back or 0 in (counts.get("engine"), counts.get("concurrency")):
        return 0
    pooled = budget.warm_tokens
    fresh = budget.largest_fresh(room, accounting.server.longest)
    if fresh > pooled:
        return fresh
    return pooled if gate.free_contexts and not budget.base - room else 0


def _entry(accounting: MemoryAccounting, ticket: Ticket) -> Json:
    return {
        "request_id": ticket.request_id,
        "age_s": round(time.monotonic() - ticket.arrived_at, 3),
        **sized("cost", accounting.budget.of_primary(ticket.cost)),
        "pooled": ticket.pooled,
        "waits_for": ticket.waits_for,
    }


def _devices(accounting: MemoryAccounting, room: Bytes) -> list[Json]:
    budget, readings = accounting.budget, accounting.monitor.readings()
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
