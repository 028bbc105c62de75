"""Runs the gate on the event loop: requests wait here until they are admitted or time out."""

import asyncio
import math
import time
from collections import deque
from contextlib import suppress
from typing import NoReturn

from denoised.admission.gate import Gate, Ticket
from denoised.errors import QueueFull, QueueTimeout
from denoised.footprint import Bytes

_RECHECK_SECONDS = 0.25  # other programs free memory too, and do not say so
_LONGEST_RETRY_AFTER = 60  # the OpenAI SDK ignores a longer one


class Queue:
    def __init__(self, gate: Gate, timeout: float | None = None) -> None:
        self.gate = gate
        self._timeout = timeout
        self._admitted: dict[Ticket, asyncio.Event] = {}
        self._admitted_at: dict[Ticket, float] = {}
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
            self._admitted[ticket] = asyncio.Event()
        self.wake()

    async def turn(self, ticket: Ticket, *, patient: bool = False) -> None:
        """Returns when the ticket is admitted. Its timeout counts from the request's arrival."""
        admitted, limit = self._admitted[ticket], None if patient else self._timeout
        with suppress(TimeoutError):
            async with asyncio.timeout(limit and ticket.arrived_at + limit - time.monotonic()):
                await admitted.wait()
        if limit and not admitted.is_set():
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
        self._admitted.pop(ticket, None)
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
            self._admitted[ticket].set()
            self.pool_hits += ticket.pooled
            self.pool_misses += bool(self.gate.rules.pool_size) and not ticket.pooled
        self.peak_reserved |= self.gate.reserved
        self.peak_waiting |= self.gate.waiting_costs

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
