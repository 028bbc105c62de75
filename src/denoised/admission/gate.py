"""Decides which requests may run or grow now, with no clock, no event loop and no model.

Tickets are served in the order in which they joined. What a waiting ticket needs is set aside for
it, so a later one can take only what would not delay it. A running ticket that must grow may also
evict later ones. The first ticket can therefore always go on, and nothing deadlocks.

The gate counts warm contexts. Which of them a request gets is the engine's choice.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from denoised.admission.books import Books, Reading, Rules
from denoised.admission.room import CONCURRENCY, MEMORY_LIMITS, Amounts, Room, claim
from denoised.admission.tickets import Need, Obstacle, State, Ticket
from denoised.errors import NeverFits, QueueFull
from denoised.host.footprint import HOST, MIB, Bytes, fits_in

# Without FIFO, a ticket that has been overtaken this many times has its needs set aside too.
MOST_PASSES = 8


@dataclass(frozen=True)
class Granted:
    ticket: Ticket


@dataclass(frozen=True)
class Evicted:
    ticket: Ticket


@dataclass(kw_only=True)
class _Round:
    """One walk over the tickets."""

    room: Room
    alone: Room  # for a ticket that ran alone
    spare: Room  # the room, less what is set aside for the tickets that were seen waiting
    passable: list[Ticket] = field(default_factory=list)  # those for which nothing is set aside
    decisions: list[Granted | Evicted] = field(default_factory=list)


class Gate:
    def __init__(self, rules: Rules, readings: Callable[[], Mapping[str, Reading]] = dict) -> None:
        self.rules = rules
        self.books = Books(rules, readings)
        self.next_number = 1
        self.open = True
        self.tickets: list[Ticket] = []  # in the order in which they joined

    @property
    def waiting(self) -> list[Ticket]:
        return [ticket for ticket in self.tickets if ticket.state is State.QUEUED]

    @property
    def running(self) -> list[Ticket]:
        """The admitted tickets, paused or not."""
        return [ticket for ticket in self.tickets if ticket.state is not State.QUEUED]

    @property
    def waiting_costs(self) -> Bytes:
        return sum((ticket.need.least for ticket in self.waiting), Bytes())

    def arrive(self, tickets: list[Ticket]) -> None:
        """Queues a request. Call `decide` before, and after.

        Its choices take one place in the queue: each joins the end once the one before is admitted.
        """
        for ticket in tickets:
            ticket.need = self._possible(ticket.need)
        first, *later = tickets
        waiting = len(self.waiting)
        if not self.open or not self._fitting(first, self.spare()) or (later and waiting):
            self._refuse_if_full(first)
        for ticket in tickets:
            ticket.number = self.next_number
            ticket.place = waiting
            ticket.unqueued = later
            self.next_number += 1
        self.tickets.append(first)

    def grow(self, ticket: Ticket, need: Need, *, moves: bool) -> None:
        """Stalls an admitted ticket until it has what it now needs. Call `decide` afterwards.

        If it `moves`, it needs its old context and its new one until `Books.end_move`.
        """
        ticket.need = self._possible(need)
        if ticket.holds_context:
            ticket.state = State.STALLED
            ticket.is_moving = moves

    def leave(self, ticket: Ticket) -> None:
        if ticket in self.tickets:
            self.tickets.remove(ticket)
            self.books.release(ticket)
        elif ticket in ticket.unqueued:
            ticket.unqueued.remove(ticket)

    def decide(self) -> list[Granted | Evicted]:
        """Grants all that can be granted now. The engine must carry these out in this order."""
        if all(ticket.state is State.RUNNING for ticket in self.tickets):
            return []
        room = self.books.room()
        walk = _Round(room=room, alone=self.books.without_holders(room), spare=room.copy())
        for ticket in self.tickets:  # a request's next choice joins during the walk
            if ticket.state is State.RUNNING:
                continue
            may_run = self.open and not ticket.is_backing_off
            if may_run and (self._grant_if_it_fits(ticket, walk) or self._make_room(ticket, walk)):
                continue
            self._note_waiting(ticket, walk)
            if self._may_be_passed(ticket):
                walk.passable.append(ticket)
            else:
                walk.spare.take(self._set_aside_for(ticket))
        return walk.decisions

    def spare(self) -> Room:
        """Returns the room that a new request could take."""
        room = self.books.room()
        for ticket in self.tickets:
            if ticket.state is not State.RUNNING and not self._may_be_passed(ticket):
                room.take(self._set_aside_for(ticket))
        return room

    def free_memory(self) -> Bytes:
        """Returns the memory that the running requests leave, under both limits."""
        return self.books.room().least_memory()

    def cache_room(self) -> int:
        """The prompt cache may have only what the running requests leave."""
        room = self.free_memory()[HOST]
        limit = self.rules.cache_limit
        return room if limit < 0 else min(room, limit)

    def _grant_if_it_fits(self, ticket: Ticket, walk: _Round) -> bool:
        option = self._fitting(ticket, walk.spare)
        if not option:
            return False
        pooled, cost = option
        is_new = ticket.state is State.QUEUED
        before = self.books.held_by(ticket)
        self.books.reserve(ticket, cost, pooled=pooled)
        for room in walk.room, walk.spare:
            room.give(before)
            room.take(self.books.held_by(ticket))
        ticket.waits_for = None
        ticket.starved = False
        walk.decisions.append(Granted(ticket))
        if is_new:
            self._count_pass(walk)
            if ticket.unqueued:
                self.tickets.append(ticket.unqueued.pop(0))
        return True

    def _make_room(self, ticket: Ticket, walk: _Round) -> bool:
        """Evicts later tickets, the newest first, if that lets this one run."""
        later = self.tickets[self.tickets.index(ticket) + 1 :]
        evictable = [other for other in reversed(later) if _may_evict(ticket, other)]
        victims = self._fewest_victims(ticket, evictable, walk.spare)
        if victims is None and ticket.is_moving and ticket.may_be_evicted:
            # There is no room for both copies, but it can give up its context and prefill again.
            victims = self._fewest_victims(replace(ticket, is_moving=False), evictable, walk.spare)
            if victims is not None:
                victims.append(ticket)
        if victims is None:
            return False
        for victim in victims:
            for room in walk.room, walk.spare:
                room.give(self.books.held_by(victim))
            self.books.release(victim)
            walk.decisions.append(Evicted(victim))
        return self._grant_if_it_fits(ticket, walk)

    def _fewest_victims(
        self, ticket: Ticket, evictable: list[Ticket], spare: Room
    ) -> list[Ticket] | None:
        """Returns None if evicting them all would not be enough. The oldest are spared first."""
        room = spare.copy()
        for other in evictable:
            room.give(self.books.held_by(other))
        if not self._fitting(ticket, room):
            return None
        victims = []
        for other in reversed(evictable):
            room.take(self.books.held_by(other))
            if not self._fitting(ticket, room):
                room.give(self.books.held_by(other))
                victims.append(other)
        return victims

    def _fitting(self, ticket: Ticket, room: Room) -> tuple[bool, Bytes] | None:
        """Returns the best of a ticket's options that the room allows."""
        for pooled, cost in ticket.need.options():
            if not room.lacking(self._added(ticket, cost, pooled=pooled)):
                return pooled, cost
        return None

    def _added(self, ticket: Ticket, cost: Bytes, *, pooled: bool) -> Amounts:
        """Returns the room that an option needs, beyond what the ticket holds."""
        amounts = claim(cost, pooled=pooled)
        if ticket.is_moving:
            del amounts[CONCURRENCY]
            return amounts
        if self._is_further_choice(ticket):  # it must leave room for one more like it, for others
            return amounts + amounts
        return amounts - self.books.held_by(ticket)

    def _set_aside_for(self, ticket: Ticket) -> Amounts:
        """Returns enough for any of a ticket's options."""
        amounts = Amounts()
        for pooled, cost in ticket.need.options():
            amounts |= self._added(ticket, cost, pooled=pooled)
        return amounts

    def _is_further_choice(self, ticket: Ticket) -> bool:
        if ticket.state is not State.QUEUED:
            return False
        return any(other.unqueued is ticket.unqueued for other in self.books.holders)

    def _may_be_passed(self, ticket: Ticket) -> bool:
        """Whether later tickets may take what it waits for."""
        if ticket.may_be_passed or self._is_further_choice(ticket):
            return True
        return not self.rules.fifo and not ticket.is_paused and ticket.passes < MOST_PASSES

    def _count_pass(self, walk: _Round) -> None:
        for earlier in list(walk.passable):
            earlier.passes += 1
            if not self._may_be_passed(earlier):
                walk.passable.remove(earlier)
                walk.spare.take(self._set_aside_for(earlier))

    def _note_waiting(self, ticket: Ticket, walk: _Round) -> None:
        ticket.waits_for = self._obstacle(ticket, walk.room)
        ticket.waited_for.add(ticket.waits_for)
        lacks_memory = ticket.waits_for in MEMORY_LIMITS
        ticket.starved = lacks_memory and not self._fitting(Ticket(need=ticket.need), walk.alone)

    def _obstacle(self, ticket: Ticket, room: Room) -> Obstacle:
        if not self.open:
            return "engine"
        if ticket.is_backing_off:
            return "free_memory"
        if self._fitting(ticket, room):
            return "queue_order"
        pooled, cost = ticket.need.options()[-1]
        obstacle = room.lacking(self._added(ticket, cost, pooled=pooled))
        assert obstacle
        return obstacle

    def _possible(self, need: Need) -> Need:
        """Leaves out the options that could never fit, and refuses a need that has no other."""
        budget = self.rules.budget
        if need.fresh is not None and need.warm is not None and not fits_in(need.fresh, budget):
            need = Need(warm=need.warm)
        for device, size in need.least.items():
            if size > budget[device]:
                raise NeverFits(
                    f"this request needs {size / MIB:.1f} MiB of {device} memory, and requests can "
                    f"have at most {budget[device] / MIB:.1f} MiB; "
                    "shorten it or ask for a smaller context",
                    numbers={"needed_bytes": size, "budget_bytes": budget[device]},
                )
        return need

    def _refuse_if_full(self, ticket: Ticket) -> None:
        waiting = len(self.waiting)
        limit = self.rules.max_waiting
        if 0 < limit <= waiting:
            raise QueueFull(
                f"the queue is full: its length is {waiting}, and the limit is {limit}",
                numbers={"queued_requests": waiting, "max_queue_requests": limit},
            )
        size = (self.waiting_costs + ticket.need.least).total()
        limit = self.rules.max_waiting_bytes
        if 0 < limit < size:
            raise QueueFull(
                f"the queue is full: it would hold requests for {size / MIB:.1f} MiB, "
                f"and the limit is {limit / MIB:.1f} MiB",
                numbers={"queued_bytes": size, "max_queue_memory_bytes": limit},
            )


def _may_evict(ticket: Ticket, later: Ticket) -> bool:
    """A ticket that has not run yet evicts only stalled ones, which may be waiting for it."""
    if not (later.may_be_evicted and later.holds_context):
        return False
    return ticket.is_paused or later.state is State.STALLED
