"""One request from its tokens to its last event.

A run is an asyncio task of its own, so a client that reads slowly holds no context.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing

import structlog

from denoised.admission.queue import Queue
from denoised.admission.tickets import Ticket
from denoised.decoding.reply import MOST_RETRIES
from denoised.decoding.task import reply_task
from denoised.engine.client.engine import Engine
from denoised.errors import ClientLeft, DeadlineExceeded, RequestError, as_request_error
from denoised.serving.choice import Choice
from denoised.serving.events import Admitted, Event, Finish, Part, Usage
from denoised.serving.prepare import Prepared, Preparer
from denoised.serving.reservation import Reservation
from denoised.serving.resolved import Resolved
from denoised.telemetry.recorder import Recorder
from denoised.telemetry.trace import ChoiceTrace, Trace

log = structlog.get_logger()

# A finished stream that is not written by then waits for its reader, and its record must not.
_WRITING_SECONDS = 1


class Run:
    def __init__(
        self,
        request: Resolved,
        cache_owner: str,
        trace: Trace,
        preparer: Preparer,
        queue: Queue,
        engine: Engine,
        recorder: Recorder,
    ) -> None:
        self.admitted = False
        self._request = request
        self._trace = trace
        self._preparer = preparer
        self._queue = queue
        self._engine = engine
        self._recorder = recorder
        self._events: asyncio.Queue[Event | RequestError] = asyncio.Queue()
        self.on_part: Callable[[Part], None] = lambda _: None
        self._cancelled_for: RequestError | None = None
        self._has_ended = False
        self._is_written = False
        self.task = asyncio.create_task(self._run(cache_owner))
        self.task.add_done_callback(self._close)
        if request.timeout:
            self._end_after(request.timeout)

    async def next_event(self) -> Event:
        event = await self._events.get()
        if isinstance(event, RequestError):
            raise event
        return event

    async def events(self) -> AsyncIterator[Event]:
        while True:
            event = await self.next_event()
            yield event
            if isinstance(event, Usage):
                return

    def cancel(self, reason: RequestError | None = None) -> None:
        """Ends the request. The first reason counts, and the default is that the client left."""
        self._cancelled_for = self._cancelled_for or reason or ClientLeft("the client left")
        self.task.cancel()

    def written(self, error: RequestError | None = None) -> None:
        """Says that no more of the reply will be written. Only then can it count as a success."""
        self._is_written = True
        self.cancel(error)
        if self._has_ended:
            self._recorder.closed(self._trace, error)

    def _end_after(self, seconds: float) -> None:
        error = DeadlineExceeded(
            f"the request did not finish within {seconds:g} s (request_timeout)",
            numbers={"request_timeout_ms": round(1000 * seconds)},
        )
        left = self._trace.arrived_at + seconds - time.monotonic()
        timer = asyncio.get_running_loop().call_later(left, self.cancel, error)
        self.task.add_done_callback(lambda _: timer.cancel())

    async def _run(self, cache_owner: str) -> None:
        trace = self._trace
        queue = self._queue
        choices = await self._preparer.prepare(self._request, cache_owner, trace)
        sizes = [choice.size for choice in choices]
        tickets = [
            Ticket(need=size.need(size.first), request_id=trace.id, arrived_at=trace.arrived_at)
            for size in sizes
        ]
        trace.choices = [
            ChoiceTrace(size=size, ticket=ticket)
            for size, ticket in zip(sizes, tickets, strict=True)
        ]
        trace.queued_at = time.monotonic()
        queue.join(tickets)
        try:
            await queue.turn(tickets[0])
            self.admitted = True
            self._recorder.admitted(trace)
            self._events.put_nowait(Admitted())
            async with asyncio.TaskGroup() as group:
                for index, (choice, ticket) in enumerate(zip(choices, tickets, strict=True)):
                    group.create_task(self._generate(index, choice, ticket))
        finally:
            for ticket in reversed(tickets):  # last first, so that none is admitted on its way out
                queue.leave(ticket)

    async def _generate(self, index: int, prepared: Prepared, ticket: Ticket) -> None:
        await self._queue.turn(ticket, patient=True)
        model = self._preparer.model
        generation = reply_task(prepared.task)
        trace = self._trace.choices[index]
        trace.max_tokens = generation.max_tokens if generation else 0
        trace.prediction_tokens = len(generation.prediction) if generation else 0
        choice = Choice(index, prepared, self._request, model, trace, self._publish)
        job = Reservation(prepared, ticket, trace, self._queue, self._engine).run()
        try:
            async with aclosing(job):
                await choice.read(job)
        finally:
            self._queue.leave(ticket)
        self._recorder.wrote(self._trace, trace, choice.raw_text)
        if trace.stats.retries == MOST_RETRIES and set(choice.tokens) <= model.blank_tokens:
            log.warning(
                f"request {ticket.request_id} has an empty reply after {MOST_RETRIES} retries; "
                "try --reasoning on"
            )

    def _publish(self, event: Event) -> None:
        if isinstance(event, Part) and not isinstance(event.content, Finish):
            self._trace.first_text_at = self._trace.first_text_at or time.monotonic()
            self.on_part(event)
        self._events.put_nowait(event)

    def _close(self, task: asyncio.Task[None]) -> None:
        """Sends the last event. As a callback, it runs even if the task never started."""
        failure: BaseException | None = self._cancelled_for or ClientLeft("the request was ended")
        if not task.cancelled():
            failure = task.exception()
        error = as_request_error(failure) if failure else None
        trace = self._trace
        predicted = sum(choice.prediction_tokens for choice in trace.choices)
        accepted = min(trace.stats.accepted_prediction, predicted)
        usage = Usage(
            prompt_tokens=trace.prompt_tokens,
            cached_tokens=trace.cached_tokens,
            completion_tokens=trace.output_tokens,
            reasoning_tokens=trace.reasoning_tokens,
            accepted_prediction_tokens=accepted,
            rejected_prediction_tokens=predicted - accepted,
            steps=trace.stats.steps,
            prefill_seconds=trace.stats.prefill_seconds,
            denoising_seconds=trace.stats.denoising_seconds,
        )
        self._events.put_nowait(error or usage)
        trace.closed_at = time.monotonic()
        self._has_ended = True
        if error or self._is_written:
            self._recorder.closed(trace, error)
        elif self._request.format.stream:
            asyncio.get_running_loop().call_later(_WRITING_SECONDS, self._recorder.closed, trace)
