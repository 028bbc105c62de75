"""Runs the gate on the event loop: requests wait here to be admitted, and to grow."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol

from denoised.admission.gate import Gate, Granted
from denoised.admission.tickets import Need, State, Ticket
from denoised.errors import OutOfMemory, QueueFull, QueueTimeout
from denoised.host.footprint import Bytes

BACK_OFF_SECONDS = 1.0
_RECHECK_SECONDS = 0.25
_STALE_READING_SECONDS = 0.75  # readings may take this long to show the memory that a request freed
_LONGEST_RETRY_AFTER = 60  # the OpenAI SDK ignores a longer one


class Holder(Protocol):
    """Tells the engine what the gate decides for a ticket that has started."""

    def granted(self) -> None: ...

    def evicted(self) -> None: ...

    def starved(self, error: OutOfMemory) -> None:
        """Ends the job, as other programs have kept its memory for too long."""


class Queue:
    def __init__(
        self, gate: Gate, timeout: float | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`clock` must be the one that stamps the tickets' arrivals and the memory readings."""
        self.gate = gate
        self._timeout = timeout
        self._clock = clock
        self._decided: dict[Ticket, asyncio.Event] = {}
        self._holders: dict[Ticket, Holder] = {}
        self._admitted_at: dict[Ticket, float] = {}
        self._refused_at: dict[Ticket, float] = {}
        self._starved_at: dict[Ticket, float] = {}
        self._service_times: deque[float] = deque([1.0], maxlen=32)
        self._most_room = Bytes()
        self.peak_reserved = Bytes()
        self.peak_waiting = Bytes()
        self.pool_hits = 0
        self.pool_misses = 0
        self.growths = 0
        self.pauses = 0

    def join(self, tickets: list[Ticket]) -> None:
        """Queues the tickets of one request. The caller must `leave` with each of them."""
        self.wake()
        try:
            self.gate.arrive(tickets)
        except QueueFull as error:
            error.retry_after = self.retry_after()
            raise
        for ticket in tickets:
            self._decided[ticket] = asyncio.Event()
        self.wake()

    async def turn(self, ticket: Ticket, *, patient: bool = False) -> None:
        """Returns when the ticket is admitted. Its timeout counts from the request's arrival."""
        limit = None if patient else self._timeout
        seconds_left = ticket.arrived_at + limit - self._clock() if limit else None
        decided = self._decided[ticket]
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds_left):
                await decided.wait()
        if ticket in self._admitted_at:
            return
        if decided.is_set():
            raise self._starved_error(ticket)
        assert limit, "only a timeout ends the wait with no decision"
        raise self._timeout_error(ticket, limit)

    def follow(self, ticket: Ticket, holder: Holder) -> None:
        self._holders[ticket] = holder

    def grow(self, ticket: Ticket, need: Need, *, moves: bool) -> None:
        self.gate.grow(ticket, need, moves=moves)
        self.wake()

    def allocated(self, ticket: Ticket) -> None:
        """Notes that the engine has carried out the ticket's latest grant."""
        ticket.allocated_at = self._clock()
        if ticket.is_moving:
            self.gate.books.end_move(ticket)
            self.wake()

    def back_off(self, ticket: Ticket) -> None:
        """Takes back a grant that a device has refused. The ticket gets another in a while."""
        self.gate.books.release(ticket)
        ticket.is_backing_off = True
        self._refused_at[ticket] = self._clock()
        self.wake()

    def leave(self, ticket: Ticket) -> None:
        self.gate.leave(ticket)
        self._decided.pop(ticket, None)
        self._holders.pop(ticket, None)
        self._refused_at.pop(ticket, None)
        admitted_at = self._admitted_at.pop(ticket, None)
        if admitted_at is not None:
            self._service_times.append(self._clock() - admitted_at)
        self.wake()

    def set_open(self, is_open: bool) -> None:
        """Resumes or pauses admission. Queued requests keep their places meanwhile."""
        self.gate.open = is_open
        self.wake()

    def wake(self) -> None:
        for ticket, refused_at in self._refused_at.items():
            ticket.is_backing_off = self._clock() - refused_at < BACK_OFF_SECONDS
        for decision in self.gate.decide():
            holder = self._holders.get(decision.ticket)
            if holder is None:
                self._admit(decision.ticket)
            elif isinstance(decision, Granted):
                holder.granted()
            else:
                holder.evicted()
        self._watch_starved()
        self.peak_reserved |= self.gate.books.reserved
        self.peak_waiting |= self.gate.waiting_costs

    def room_alone(self) -> Bytes:
        """Returns the most memory that a request running alone could have had so far."""
        books = self.gate.books
        self._most_room |= books.without_holders(books.room()).least_memory()
        return self._most_room

    async def keep_waking(self) -> NoReturn:
        """Looks at free memory again and again, as nothing tells us when it changes."""
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            self.room_alone()
            self.wake()

    def retry_after(self) -> int:
        """Estimates how many seconds the queue will take to clear."""
        usual = sum(self._service_times) / len(self._service_times)
        seconds = usual * (len(self.gate.waiting) + 1) / max(len(self.gate.running), 1)
        return min(max(math.ceil(seconds), 1), _LONGEST_RETRY_AFTER)

    def _admit(self, ticket: Ticket) -> None:
        self._admitted_at[ticket] = self._clock()
        self._decided[ticket].set()
        if ticket.pooled:
            self.pool_hits += 1
        elif self.gate.rules.pool_size:
            self.pool_misses += 1

    def _watch_starved(self) -> None:
        """Lets others pass a starved request, and in the end has it refused."""
        now = self._clock()
        self._starved_at = {
            ticket: self._starved_at.get(ticket, now)
            for ticket in self.gate.tickets
            if ticket.starved
        }
        for ticket in self.gate.tickets:
            seconds = now - self._starved_at.get(ticket, now)
            ticket.may_be_passed = seconds > _STALE_READING_SECONDS
            if not 0 < self.gate.rules.starved_seconds < seconds:
                continue
            if ticket.state is State.QUEUED:
                self._decided[ticket].set()
            else:
                self._holders[ticket].starved(self._starved_error(ticket))

    def _starved_error(self, ticket: Ticket) -> OutOfMemory:
        return OutOfMemory(
            "other programs hold the memory that this request needs, and have not freed it "
            f"within {self.gate.rules.starved_seconds:g} s (--free-memory-timeout); "
            "shorten it or ask for a smaller context",
            numbers={"needed_bytes": ticket.need.least.total()},
            retry_after=self.retry_after(),
        )

    def _timeout_error(self, ticket: Ticket, limit: float) -> QueueTimeout:
        waited_ms = int(1000 * (self._clock() - ticket.arrived_at))
        limit_ms = round(1000 * limit)
        return QueueTimeout(
            f"not admitted within {limit_ms} ms: the request waited for {ticket.waits_for}",
            numbers={"waited_ms": waited_ms, "queue_timeout_ms": limit_ms},
            retry_after=self.retry_after(),
        )
