"""Runs the gate on the event loop: requests wait here until they are admitted or time out."""

import asyncio
import math
import time
from collections import deque
from contextlib import suppress
from typing import NoReturn

from denoised.admission.gate import Gate, Ticket
from denoised.errors import OutOfMemory, QueueFull, QueueTimeout
from denoised.host.footprint import Bytes

_RECHECK_SECONDS = 0.25  # other programs free memory too, and do not say so
_STALE_READING_SECONDS = 0.75  # until readings show what a request that has left gave back
_LONGEST_RETRY_AFTER = 60  # the OpenAI SDK ignores a longer one


class Queue:
    def __init__(self, gate: Gate, timeout: float | None = None) -> None:
        self.gate = gate
        self._timeout = timeout
        self._decided: dict[Ticket, asyncio.Event] = {}
        self._admitted_at: dict[Ticket, float] = {}
        self._starved_at: dict[Ticket, float] = {}
        self._service_times: deque[float] = deque([1.0], maxlen=32)
        self._most_room = Bytes()
        self.peak_reserved, self.peak_waiting = Bytes(), Bytes()
        self.pool_hits = self.pool_misses = 0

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
        with suppress(TimeoutError):
            async with asyncio.timeout(limit and ticket.arrived_at + limit - time.monotonic()):
                await self._decided[ticket].wait()
        if ticket in self._admitted_at:
            return
        if self._decided[ticket].is_set():
            raise OutOfMemory(
                "other programs hold the memory that this request needs, and have not freed it "
                f"within {self.gate.rules.starved_seconds:g} s (--free-memory-timeout); "
                "shorten it or ask for a smaller context",
                numbers={"needed_bytes": ticket.cost.total()},
                retry_after=self.retry_after(),
            )
        if limit:
            waited, limit_ms = time.monotonic() - ticket.arrived_at, round(1000 * limit)
            raise QueueTimeout(
                f"not admitted within {limit_ms} ms: the request waited for {ticket.waits_for}",
                numbers={"waited_ms": int(1000 * waited), "queue_timeout_ms": limit_ms},
                retry_after=self.retry_after(),
            )

    def allocated(self, ticket: Ticket) -> None:
        ticket.allocated_at = ticket.allocated_at or time.monotonic()

    def leave(self, ticket: Ticket) -> None:
        self.gate.leave(ticket)
        self._decided.pop(ticket, None)
        if (admitted_at := self._admitted_at.pop(ticket, None)) is not None:
            self._service_times.append(time.monotonic() - admitted_at)
        self.wake()

    def set_open(self, is_open: bool) -> None:
        """Resumes or pauses admission. Queued requests keep their places meanwhile."""
        self.gate.open = is_open
        self.wake()

    def wake(self) -> None:
        for ticket in self.gate.admit():
            self._admitted_at[ticket] = time.monotonic()
            self._decided[ticket].set()
            self.pool_hits += ticket.pooled
            self.pool_misses += bool(self.gate.rules.pool_size) and not ticket.pooled
        self._watch_starved()
        self.peak_reserved |= self.gate.reserved
        self.peak_waiting |= self.gate.waiting_costs

    def _watch_starved(self) -> None:
        """Lets others pass a starved request, and in the end wakes it to be refused."""
        now, waiting = time.monotonic(), self.gate.waiting
        self._starved_at = {t: self._starved_at.get(t, now) for t in waiting if t.starved}
        for ticket in waiting:
            seconds = now - self._starved_at.get(ticket, now)
            ticket.may_be_passed = seconds > _STALE_READING_SECONDS
            if 0 < self.gate.rules.starved_seconds < seconds:
                self._decided[ticket].set()

    def room_alone(self) -> Bytes:
        """Returns the most memory that a request running alone could have had so far."""
        self._most_room |= self.gate.rooms()["free_memory"] + self.gate.reserved
        return self._most_room & self.gate.rules.budget

    async def keep_waking(self) -> NoReturn:
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            self.room_alone()
            self.wake()

    def retry_after(self) -> int:
        """Estimates how many seconds the queue will take to clear."""
        usual = sum(self._service_times) / len(self._service_times)
        seconds = usual * (len(self.gate.waiting) + 1) / max(len(self.gate.running), 1)
        return min(max(math.ceil(seconds), 1), _LONGEST_RETRY_AFTER)
