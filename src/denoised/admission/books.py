"""The books of the gate: the limits, what each ticket holds, and the room that this leaves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from denoised.admission.room import CONCURRENCY, WARM_CONTEXTS, Amounts, Resource, Room, claim
from denoised.admission.tickets import State, Ticket
from denoised.host.footprint import Bytes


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


class Books:
    def __init__(self, rules: Rules, readings: Callable[[], Mapping[str, Reading]]) -> None:
        self._rules = rules
        self._readings = readings
        self.holders: list[Ticket] = []
        self.reserved = Bytes()
        self.free_contexts = rules.pool_size

    def room(self) -> Room:
        """Returns what is left, by our own accounting and by measurement."""
        rules = self._rules
        amounts: dict[Resource, int] = {WARM_CONTEXTS: self.free_contexts}
        if rules.max_running:
            amounts[CONCURRENCY] = rules.max_running - len(self.holders)
        for device, size in rules.budget.items():
            amounts["memory_limit", device] = size - self.reserved[device]
        for device, reading in self._readings().items():
            unmeasured = sum(_unmeasured(ticket, device, reading) for ticket in self.holders)
            free = reading.free + reading.reclaimable - unmeasured - rules.margin
            amounts["free_memory", device] = free
        return Room(amounts)

    def without_holders(self, room: Room) -> Room:
        """Returns what this room would be if no ticket held anything."""
        empty = room.copy()
        for ticket in self.holders:
            empty.give(self.held_by(ticket))
        return empty

    def held_by(self, ticket: Ticket) -> Amounts:
        return claim(ticket.cost, pooled=ticket.holds_warm) if ticket.holds_context else Amounts()

    def reserve(self, ticket: Ticket, cost: Bytes, *, pooled: bool) -> None:
        """Lets a ticket run at this cost. One that is moving also keeps what it had."""
        ticket.measured = self._measured(ticket)
        ticket.allocated_at = None
        holds_warm = pooled
        if ticket.is_moving:
            cost = cost + ticket.cost
            holds_warm = pooled or ticket.holds_warm
        self._set(ticket, cost, holds_warm=holds_warm)
        if not ticket.holds_context:
            self.holders.append(ticket)
        ticket.pooled = pooled
        ticket.state = State.RUNNING

    def end_move(self, ticket: Ticket) -> None:
        """Gives back the old context of a ticket that has moved."""
        cost = ticket.need.warm if ticket.pooled else ticket.need.fresh
        assert cost is not None
        ticket.is_moving = False
        self._set(ticket, cost, holds_warm=ticket.pooled)

    def release(self, ticket: Ticket) -> None:
        if ticket.holds_context:
            self.holders.remove(ticket)
        self._set(ticket, Bytes(), holds_warm=False)
        ticket.is_moving = False
        ticket.state = State.EVICTED

    def _set(self, ticket: Ticket, cost: Bytes, *, holds_warm: bool) -> None:
        self.reserved = self.reserved - ticket.cost + cost
        self.free_contexts += int(ticket.holds_warm) - int(holds_warm)
        ticket.cost = cost
        ticket.holds_warm = holds_warm
        ticket.measured = ticket.measured & cost

    def _measured(self, ticket: Ticket) -> Bytes:
        return Bytes(
            {
                device: ticket.cost[device] - _unmeasured(ticket, device, reading)
                for device, reading in self._readings().items()
            }
        )


def _unmeasured(ticket: Ticket, device: str, reading: Reading) -> int:
    """Returns how much of a ticket's cost the reading does not include yet."""
    if ticket.allocated_at is not None and ticket.allocated_at < reading.taken_at:
        return 0
    return ticket.cost[device] - ticket.measured[device]
