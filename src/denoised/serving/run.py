"""One request from its tokens to its last event.

It is a task of its own, so a client that reads slowly holds neither a context nor the engine.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing

import numpy as np
import structlog

from denoised.admission.gate import Ticket
from denoised.chat.parser import Piece, ReplyParser
from denoised.decoding.task import CanvasSampler, Task
from denoised.errors import ClientLeft, GenerationFailed, RequestError
from denoised.serving.events import Admitted, Event, Finish, Part, Usage
from denoised.serving.recorder import Recorder
from denoised.serving.request import Request
from denoised.serving.sampling import configured
from denoised.serving.sizing import size_request
from denoised.serving.station import Station
from denoised.serving.trace import ChoiceTrace, Trace
from denoised.settings import Settings

log = structlog.get_logger()


class Run:
    def __init__(
        self,
        request: Request,
        trace: Trace,
        station: Station,
        settings: Settings,
        recorder: Recorder,
    ) -> None:
        self._request = request
        self._trace = trace
        self._station = station
        self._settings = settings
        self._recorder = recorder
        self._events: asyncio.Queue[Event | RequestError] = asyncio.Queue()
        self._cancelled_for: RequestError = ClientLeft("the client left")
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._close)

    async def next_event(self) -> Event:
        event = await self._events.get()
        if isinstance(event, RequestError):
            raise event
        return event

    async def events(self) -> AsyncIterator[Event]:
        while not isinstance(event := await self.next_event(), Usage):
            yield event
        yield event

    def cancel(self) -> None:
        self.task.cancel()

    async def _run(self) -> None:
        station, request = self._station, self._request
        longest = station.model.description.context_length
        prompt = await asyncio.to_thread(station.model.encode, request.prompt, 2 * longest)
        limit = request.max_tokens or max(self._settings.max_tokens or 0, 0)
        self._sampler = sampler = configured(
            station.sampler, request.options, station.traits.step_rows
        )
        canvas = sampler.canvas_length if isinstance(sampler, CanvasSampler) else 0
        size = size_request(len(prompt), limit, canvas, longest, station.budget.pool_tokens)
        cost = station.budget.cost(size.n_ctx, size.needed, pooled=size.pooled)
        ticket = Ticket(cost, size.pooled, self._trace.id, self._trace.arrived_at)
        choice = ChoiceTrace(len(prompt), size, ticket)
        self._trace.choices = [choice]
        station.queue.join([ticket])
        try:
            await station.queue.turn(ticket)
            self._recorder.admitted(self._trace)
            self._events.put_nowait(Admitted())
            await self._generate(0, prompt, choice)
        finally:
            station.queue.leave(ticket)

    async def _generate(self, index: int, prompt: list[int], choice: ChoiceTrace) -> None:
        station, size = self._station, choice.size
        sampler = self._sampler
        task = Task(
            np.array(prompt, np.int32), size.max_tokens, self._seed(), sampler, station.traits
        )
        parser = ReplyParser(
            station.model.tokenizer, station.model.syntax, self._request.stops, prompt
        )
        job = station.engine.generate(task, choice.ticket.slot, size.n_ctx, size.needed)
        async with aclosing(job):
            async for progress in job:
                choice.ticket.allocated_at = choice.ticket.allocated_at or time.monotonic()
                self._emit(index, parser.feed(progress.tokens))
                choice.effort, choice.output_tokens = progress.effort, parser.tokens
                if parser.stopped:
                    break
        self._emit(index, parser.finish())
        choice.finish_reason = "stop" if parser.stopped else progress.finish or "stop"
        self._emit(index, [Finish(choice.finish_reason)])

    def _seed(self) -> int:
        seed = self._request.options.seed
        seed = self._settings.seed if seed is None else seed
        return secrets.randbits(63) if seed is None or seed == -1 else seed % (1 << 64)

    def _emit(self, index: int, contents: Iterable[Piece | Finish]) -> None:
        for content in contents:
            self._events.put_nowait(Part(index, content))

    def _close(self, task: asyncio.Task[None]) -> None:
        """A callback, as it must also run for a task that is cancelled before it starts."""
        error = self._cancelled_for if task.cancelled() else _failure_of(task)
        self._recorder.closed(self._trace, error)
        choices = self._trace.choices
        usage = Usage(sum(c.prompt_tokens for c in choices), sum(c.output_tokens for c in choices))
        self._events.put_nowait(error or usage)


def _failure_of(task: asyncio.Task[None]) -> RequestError | None:
    error = task.exception()
    if error is None or isinstance(error, RequestError):
        return error
    log.error("a request failed unexpectedly", exc_info=error)
    return GenerationFailed("the server failed unexpectedly; its log has the cause")
