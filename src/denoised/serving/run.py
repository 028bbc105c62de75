"""One request from its tokens to its last event.

It is a task of its own, so a client that reads slowly holds neither a context nor the engine.
"""

import asyncio
import secrets
import time
import traceback
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import structlog

from denoised.admission.gate import Ticket
from denoised.decoding.method import Method
from denoised.decoding.task import Task
from denoised.errors import ClientLeft, GenerationFailed, RequestError
from denoised.grammar.constraints import Grammar
from denoised.serving.choice import Choice
from denoised.serving.events import Admitted, Event, Finish, Part, PreviewUpdate, Usage
from denoised.serving.recorder import Recorder
from denoised.serving.request import Request
from denoised.serving.state import ServerState
from denoised.serving.trace import ChoiceTrace, Trace
from denoised.steps import Ints

log = structlog.get_logger()


class Run:
    def __init__(
        self,
        request: Request,
        trace: Trace,
        state: ServerState,
        recorder: Recorder,
        workers: Executor,
    ) -> None:
        self._request = request
        self.trace = trace
        self._state = state
        self._recorder = recorder
        self._workers = workers
        self._events: asyncio.Queue[Event | RequestError] = asyncio.Queue()
        self._cancelled_for: RequestError | None = None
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

    def cancel(self, reason: RequestError | None = None) -> None:
        """The first reason stands. Without one, the client has left."""
        self._cancelled_for = self._cancelled_for or reason or ClientLeft("the client left")
        self.task.cancel()

    async def _run(self) -> None:
        state, trace, queue = self._state, self.trace, self._state.queue
        trace.method = state.method.with_options(self._request.options.decoding_options())
        trace.method.validate(state.traits.step_rows)
        seed = self._option("seed")
        repeatable = seed not in (None, -1)
        trace.seed = seed % (1 << 64) if repeatable else secrets.randbits(32)
        trace.choices_a_prompt = self._request.choices
        constraints = self._request.constraints
        grammar = await state.model.compiler.compile(constraints) if constraints else None
        choices = self._choices(*await self._tokenise(), trace.method, grammar, repeatable)
        trace.choices = [choice.trace for choice in choices]
        tickets = [choice.trace.ticket for choice in choices]
        trace.queued_at = time.monotonic()
        queue.join(tickets)
        try:
            await queue.turn(tickets[0])
            self._recorder.admitted(trace)
            self._events.put_nowait(Admitted())
            async with asyncio.TaskGroup() as group:
                for choice in choices:
                    group.create_task(choice.generate())
        finally:
            for ticket in reversed(tickets):  # or one that leaves would admit the next
                queue.leave(ticket)

    async def _tokenise(self) -> tuple[list[Ints], Ints]:
        """The prompts, and the suffix."""
        began, model, prompts = time.monotonic(), self._state.model, list[Ints]()
        # Enough to tell by how much a prompt is too long, without reading megabytes of it.
        at_most = 2 * max(self._state.sizer.longest, model.description.context_length)
        in_thread, suffix = partial(asyncio.get_running_loop().run_in_executor, self._workers), []
        for prompt in self._request.prompts:
            prompts.append(await in_thread(model.encode, prompt, at_most))
        if text := self._request.suffix:
            suffix = await in_thread(
                partial(model.tokenizer.encode, text, add_bos=False, at_most=at_most)
            )
        self.trace.tokenising_seconds = time.monotonic() - began
        self.trace.prompt_tokens = sum(len(prompt) + len(suffix) for prompt in prompts)
        return prompts, np.array(suffix, np.int32)

    def _choices(
        self,
        prompts: list[Ints],
        suffix: Ints,
        method: Method,
        grammar: Grammar | None,
        repeatable: bool,
    ) -> list[Choice]:
        state, request, trace = self._state, self._request, self.trace
        state.model.known(list(request.penalties.bias), "logit_bias")
        may_be_cut = bool(grammar) or state.budget.settings.reasoning_budget >= 0
        extra = method.extra_tokens(len(suffix), may_be_cut=may_be_cut)
        room, choices = state.queue.room_alone(), list[Choice]()
        caches = method.prefix_unit and self._option("cache_prompt") is not False
        owner = trace.caller.key.digest if trace.caller.key else ""
        for prompt in prompts:
            size = state.sizer.size(
                len(prompt) + extra, request.max_tokens, method, request.allocation, room
            )
            for seed in range(trace.seed, trace.seed + request.choices):
                task = Task(
                    prompt,
                    size.max_tokens,
                    seed,
                    method,
                    state.traits,
                    request.penalties,
                    request.top_logprobs,
                    repeatable=repeatable,
                    cache_owner=owner if caches else None,
                    suffix=suffix,
                    drafts=request.diffusing,
                )
                own = ChoiceTrace(size, Ticket(size.cost, size.pooled, trace.id, trace.arrived_at))
                choices.append(
                    Choice(len(choices), task, grammar, own, request, state, self._publish)
                )
        return choices

    def _option(self, name: str) -> Any:
        """The request's, else the server's."""
        asked = getattr(self._request.options, name)
        return getattr(self._state.budget.settings, name) if asked is None else asked

    def _publish(self, event: Part | PreviewUpdate) -> None:
        if isinstance(event, Part) and not isinstance(event.content, Finish):
            self.trace.first_text_at = self.trace.first_text_at or time.monotonic()
        self._events.put_nowait(event)

    def _close(self, task: asyncio.Task[None]) -> None:
        """A callback, as it must also run for a task that is cancelled before it starts."""
        failure: BaseException | None = self._cancelled_for or ClientLeft("the request was ended")
        if not task.cancelled():
            failure = task.exception()
        error = as_request_error(failure) if failure else None
        self._events.put_nowait(error or self.trace.usage)
        self._recorder.closed(self.trace, error)


def as_request_error(error: BaseException) -> RequestError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, RequestError):
        return error
    # Its message could quote the request, so only its type and its place are logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error(f"a request failed with {type(error).__name__}\nTraceback:\n{frames}")
    return GenerationFailed("the server failed unexpectedly; its log has the cause")
