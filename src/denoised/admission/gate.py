"""Decides which requests may run now, with no clock, no event loop and no model.

The gate counts memory and free warm contexts. Which context a request gets is the engine's choice.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from denoised.errors import NeverFits, QueueFull
from denoised.host.footprint import HOST, MIB, Bytes, times

# Without FIFO, a request that has been overtaken this many times blocks all behind it.
MOST_PASSES = 8

Obstacle = Literal[
    "engine", "concurrency", "context_pool", "memory_limit", "free_memory", "queue_order"
]
_MEMORY = ("memory_limit", "free_memory")


@dataclass(frozen=True, kw_only=True)
class Rules:
    budget: Bytes  # what requests may take of each device, all together
    margin: int = 0
    pool_size: int = 0
    max_running: int = 0  # 0 is no limit, here and in the next three
    max_waiting: int = 0
    max_waiting_bytes: int = 0
    starved_seconds: float = 0  # how long a request may wait for other programs' memory
    fifo: bool = True
    cache_limit: int = 0  # of the prompt cache, in bytes; below 0 is no limit


@dataclass(frozen=True, kw_only=True)
class Reading:
    total: int
    free: int
    taken_at: float = 0.0
    source: str = ""
    reclaimable: int = 0  # the prompt cache, which is evicted for any request that needs the room


@dataclass(eq=False, kw_only=True)
class Ticket:
    cost: Bytes
    pooled: bool
    request_id: int = 0
    arrived_at: float = 0.0
    number: int = 0
    place: int = 0  # the length of the queue when it arrived
    waits_for: Obstacle | None = None
    waited_for: set[Obstacle] = field(default_factory=set)
    passes: int = 0
    allocated_at: float | None = None  # readings taken later include its cost
    starved: bool = False  # other programs leave too little memory for it, even if it ran alone
    may_be_passed: bool = False  # it has been starved for a while
    # The choices of a request that have not joined the queue yet. They all share this one list.
    unqueued: list["Ticket"] = field(default_factory=list, repr=False)


def fits_in(cost: Bytes, room: Bytes) -> bool:
    return all(size <= room[name] for name, size in cost.items() if size > 0)


class Gate:
    def __init__(self, rules: Rules, readings: Callable[[], Mapping[str, Reading]] = dict) -> None:
        self.rules = rules
        self._readings = readings
        self.next_number = 1
        self.open = True
        self.waiting: list[Ticket] = []
        self.running: list[Ticket] = []
        self.free_contexts = rules.pool_size
        self.reserved = Bytes()

    def arrive(self, tickets: list[Ticket]) -> None:
        """Queues a request. Call `admit` before, and after.

        Its choices take one place in the queue: each joins the end once the one before is admitted.
        """
        for ticket in tickets:
            self._refuse_if_impossible(ticket.cost)
        first, *later = tickets
        if self._obstacle(first) or self.is_held_back or (later and self.waiting):
            self._refuse_if_full(first)
        for ticket in tickets:
            ticket.number = self.next_number
            ticket.place = len(self.waiting)
            ticket.unqueued = later
            self.next_number += 1
        self.waiting.append(first)

    def admit(self) -> list[Ticket]:
        """Admits every ticket that may run now, and records what the others wait for."""
        admitted: list[Ticket] = []
        passed: list[Ticket] = []
        unseen = deque(self.waiting)
        blocked = False
        while unseen:
            ticket = unseen.popleft()
            ticket.waits_for = "queue_order" if blocked else self._obstacle(ticket)
            ticket.starved = ticket.waits_for in _MEMORY and self._is_starved(ticket)
            if ticket.waits_for:
                ticket.waited_for.add(ticket.waits_for)
                passed.append(ticket)
                blocked = blocked or self._holds_back(ticket)
                continue
            self._reserve(ticket)
            admitted.append(ticket)
            if ticket.unqueued:
                unseen.append(ticket.unqueued.pop(0))
            for earlier in passed:
                earlier.passes += 1
            blocked = any(map(self._holds_back, passed))
        self.waiting = passed
        return admitted

    def grow(self, ticket: Ticket, more: Bytes) -> bool:
        """Adds to a running ticket's reservation, if there is room. Says whether there was."""
        if self._lacking(more):
            return False
        ticket.cost = ticket.cost + more
        ticket.allocated_at = None  # no reading includes the new part yet
        self.reserved += more
        return True

    def give_back(self, ticket: Ticket, less: Bytes) -> None:
        """Takes a part off a running ticket's reservation. Call `admit` afterwards."""
        less = less & ticket.cost
        ticket.cost = ticket.cost - less
        self.reserved -= less

    def leave(self, ticket: Ticket) -> None:
        if ticket in self.waiting:
            self.waiting.remove(ticket)
        elif ticket in ticket.unqueued:
            ticket.unqueued.remove(ticket)
        elif ticket in self.running:
            self.running.remove(ticket)
            self.reserved -= ticket.cost
            if ticket.pooled:
                self.free_contexts += 1

    def rooms(self) -> dict[Obstacle, Bytes]:
        """Returns each device's room for a new request, by our accounting and by measurement."""
        budget = self.rules.budget
        by_accounting = Bytes({name: size - self.reserved[name] for name, size in budget.items()})
        by_readings = Bytes(by_accounting)
        for name, reading in self._readings().items():
            by_readings[name] = max(self._free(name, reading), 0)
        return {"memory_limit": by_accounting, "free_memory": by_readings}

    def room(self) -> Bytes:
        rooms = self.rooms()
        return rooms["memory_limit"] & rooms["free_memory"]

    def cache_room(self) -> int:
        """The prompt cache may have only what the running requests leave."""
        room = self.room()[HOST]
        limit = self.rules.cache_limit
        return room if limit < 0 else min(room, limit)

    def _free(self, device: str, reading: Reading) -> int:
        unseen = sum(
            ticket.cost[device]
            for ticket in self.running
            if ticket.allocated_at is None or ticket.allocated_at >= reading.taken_at
        )
        return reading.free + reading.reclaimable - unseen - self.rules.margin

    def _is_starved(self, ticket: Ticket) -> bool:
        return any(
            ticket.cost[name] > max(self._free(name, reading) + self.reserved[name], 0)
            for name, reading in self._readings().items()
        )

    def _refuse_if_impossible(self, cost: Bytes) -> None:
        for name, size in cost.items():
            budget = self.rules.budget[name]
            if size > budget:
                raise NeverFits(
                    f"this request needs {size / MIB:.1f} MiB of {name} memory, and requests can "
                    f"have at most {budget / MIB:.1f} MiB; shorten it or ask for a smaller context",
                    numbers={"needed_bytes": size, "budget_bytes": budget},
                )

    @property
    def is_held_back(self) -> bool:
        """Whether a new request must wait behind one that is already queued."""
        return any(map(self._holds_back, self.waiting))

    @property
    def waiting_costs(self) -> Bytes:
        return sum((ticket.cost for ticket in self.waiting), Bytes())

    def _obstacle(self, ticket: Ticket) -> Obstacle | None:
        if not self.open:
            return "engine"
        # A request's further choices leave room for one more like them, which is for others.
        count = 2 if self._has_running_choice(ticket) else 1
        if 0 < self.rules.max_running < len(self.running) + count:
            return "concurrency"
        if ticket.pooled and self.free_contexts < count:
            return "context_pool"
        return self._lacking(times(ticket.cost, count))

    def _lacking(self, cost: Bytes) -> Obstacle | None:
        """Returns the first limit on memory that this cost would break."""
        for obstacle, room in self.rooms().items():
            if not fits_in(cost, room):
                return obstacle
        return None

    def _has_running_choice(self, ticket: Ticket) -> bool:
        return any(other.unqueued is ticket.unqueued for other in self.running)

    def _holds_back(self, ticket: Ticket) -> bool:
        """Whether those behind it must wait. They need not if their waiting would not help it."""
        if ticket.may_be_passed or self._has_running_choice(ticket):
            return False
        return self.rules.fifo or ticket.passes >= MOST_PASSES

    def _reserve(self, ticket: Ticket) -> None:
        self.running.append(ticket)
        self.reserved += ticket.cost
        if ticket.pooled:
            self.free_contexts -= 1

    def _refuse_if_full(self, ticket: Ticket) -> None:
        limit = self.rules.max_waiting
        if 0 < limit <= len(self.waiting):
            raise QueueFull(
                f"the queue is full: {len(self.waiting)} requests wait, and the limit is {limit}",
                numbers={"queued_requests": len(self.waiting), "max_queue_requests": limit},
            )
        size = (self.waiting_costs + ticket.cost).total()
        limit = self.rules.max_waiting_bytes
        if 0 < limit < size:
            raise QueueFull(
                f"the queue is full: it would hold requests for {size / MIB:.1f} MiB, "
                f"and the limit is {limit / MIB:.1f} MiB",
                numbers={"queued_bytes": size, "max_queue_memory_bytes": limit},
            )
