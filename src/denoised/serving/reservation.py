"""Keeps one choice's context in the engine equal to what the gate has granted it."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import structlog

from denoised.admission.queue import BACK_OFF_SECONDS, Queue
from denoised.admission.tickets import Ticket
from denoised.decoding.task import reply_task
from denoised.engine.client.engine import Engine
from denoised.engine.messages import Evict, Grant, Progress, Resume, Start, Truncate, Wanted
from denoised.errors import OutOfMemory
from denoised.serving.prepare import Prepared
from denoised.telemetry.trace import ChoiceTrace

log = structlog.get_logger()


class Reservation:
    def __init__(
        self, prepared: Prepared, ticket: Ticket, trace: ChoiceTrace, queue: Queue, engine: Engine
    ) -> None:
        self._prepared = prepared
        self._size = prepared.size
        self._ticket = ticket
        self._trace = trace
        self._queue = queue
        self._engine = engine
        self._length = prepared.size.first  # that the ticket has, or waits for
        self._grant = self._new_grant(serial=0)
        self._is_grant_open = True  # the engine has not yet said what became of it
        self._refusals = 0  # in a row
        self._paused_at: float | None = None
        self._is_truncated = False

    async def run(self) -> AsyncGenerator[Progress, None]:
        """Starts an admitted ticket's job, and yields its progress. Closing cancels the job."""
        ticket = self._ticket
        task = self._prepared.task
        self._trace.admit(cost=ticket.cost, pooled=ticket.pooled)
        self._queue.follow(ticket, self)
        ticket.may_be_evicted = reply_task(task) is not None  # any other task never has to grow
        start = Start(
            job=ticket.number, task=task, grant=self._grant, thinking=self._prepared.thinking
        )
        try:
            async with aclosing(self._engine.generate(start)) as reports:
                async for report in reports:
                    # A report may cross a later grant or an eviction, which then overrules it.
                    if report.grant == self._grant.serial and ticket.holds_context:
                        self._read(report)
                    if isinstance(report, Progress):
                        yield report
        finally:
            self._end_pause()

    def granted(self) -> None:
        earlier = self._grant
        self._grant = self._new_grant(earlier.serial + 1)
        self._is_grant_open = True
        self._end_pause()
        if not self._grant.warm and (
            earlier.warm or self._grant.context_tokens > earlier.context_tokens
        ):
            self._trace.growths += 1
            self._queue.growths += 1
        self._engine.send(Resume(self._ticket.number, self._grant))

    def evicted(self) -> None:
        self._begin_pause()
        self._engine.send(Evict(self._ticket.number))

    def starved(self, error: OutOfMemory) -> None:
        if not self._is_truncated:
            self._is_truncated = True
            log.warning(f"request {self._ticket.request_id} ends early: {error.message}")
            self._engine.send(Truncate(self._ticket.number, error))

    def _read(self, report: Progress | Wanted) -> None:
        if isinstance(report, Wanted) and report.refusal:
            self._back_off(report.refusal)
            return
        if self._is_grant_open:
            self._is_grant_open = False
            self._refusals = 0
            self._queue.allocated(self._ticket)
        if isinstance(report, Wanted):
            self._grow(report)

    def _grow(self, wanted: Wanted) -> None:
        size = self._size
        self._length = size.grown(self._length, wanted.tokens)
        room = size.longest_warm if self._grant.warm else self._grant.context_tokens
        moves = wanted.has_cache and self._length > room
        self._queue.grow(self._ticket, size.need(self._length), moves=moves)
        if self._ticket.is_paused:
            self._begin_pause()

    def _back_off(self, refusal: OutOfMemory) -> None:
        self._begin_pause()
        self._refusals += 1
        patience = self._queue.gate.rules.starved_seconds
        if 0 < patience < self._refusals * BACK_OFF_SECONDS:
            self.starved(refusal)
        self._queue.back_off(self._ticket)

    def _new_grant(self, serial: int) -> Grant:
        self._trace.context_tokens = self._size.context_tokens(self._length)
        return Grant(
            serial=serial,
            warm=self._ticket.pooled,
            context_tokens=self._size.context_tokens(self._length),
            needed_tokens=self._length,
            may_copy=self._ticket.is_moving or self._ticket.pooled,  # a warm one exists already
            cache_room=self._queue.gate.cache_room(),
        )

    def _begin_pause(self) -> None:
        if self._paused_at is None:
            self._paused_at = time.monotonic()
            self._trace.pauses += 1
            self._queue.pauses += 1

    def _end_pause(self) -> None:
        if self._paused_at is not None:
            self._trace.paused_seconds += time.monotonic() - self._paused_at
            self._paused_at = None
