"""One generating request over HTTP, from its body to its last byte."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import TypeVar

from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from denoised.api.dialects.choices import ChoicesWriter
from denoised.api.dialects.dialect import Dialect, Frame, Writer
from denoised.api.dialects.live import LiveWriter
from denoised.api.http.bodies import within
from denoised.api.http.identity import caller_of
from denoised.api.http.limiter import BodyReader
from denoised.errors import ClientLeft, InvalidRequest, RequestError, as_request_error
from denoised.serving.events import Event, Usage
from denoised.serving.request import Chat, Request
from denoised.serving.run import Run
from denoised.serving.service import Service
from denoised.settings import Settings

Result = TypeVar("Result")

# A queued stream holds back its headers this long, so that a quick refusal gets a real status code.
HOLD_STATUS_SECONDS = 3.0
_PINGS_BEFORE_A_CHUNK = 3


async def exchange(
    http: HttpRequest, service: Service, reader: BodyReader, dialect: Dialect
) -> Response:
    caller = caller_of(http.scope)
    trace = service.recorder.arrived(http.scope["path"], caller)
    try:
        body = await reader.read(http, dialect.body)
        request = await reader.work(body.to_request)
        _check_limits(request, service.settings)
        request = service.state.preparer.with_defaults(request)
        writer = dialect.writer(body, request, service.state.model.name)
        if request.diffusing and isinstance(writer, ChoicesWriter):
            writer = LiveWriter(writer)
        run = service.start(request, caller, trace)
    except BaseException as error:
        reader.release()
        if isinstance(error, asyncio.CancelledError):
            service.recorder.closed(trace, ClientLeft("the connection was closed"))
            raise
        refusal = as_request_error(error)
        service.recorder.closed(trace, refusal)
        raise refusal from None
    run.task.add_done_callback(lambda _: reader.release())
    if not request.stream:
        return JSONResponse(writer.whole(await _while_connected(http, run, _collect(run))))
    await _while_connected(http, run, _admission(run))
    return _Stream(run, writer, service.settings.sse_ping_interval)


def _check_limits(request: Request, settings: Settings) -> None:
    if isinstance(chat := request.prompts[0], Chat):
        within(settings, "max_tools", len(chat.tools), "tools")
    within(settings, "max_choices", request.choices * len(request.prompts), "n")
    if request.stream and not settings.streaming:
        raise InvalidRequest("stream: this server has streaming turned off", param="stream")


async def _collect(run: Run) -> list[Event]:
    return [event async for event in run.events()]


async def _admission(run: Run) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(HOLD_STATUS_SECONDS):
            await run.next_event()


async def _while_connected(http: HttpRequest, run: Run, work: Awaitable[Result]) -> Result:
    async def cancel_on_departure() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        run.cancel()

    watcher = asyncio.create_task(cancel_on_departure())
    try:
        return await work
    except asyncio.CancelledError:
        run.cancel()
        raise
    finally:
        watcher.cancel()


class _Stream(EventSourceResponse):
    def __init__(self, run: Run, writer: Writer, ping: float) -> None:
        super().__init__(_frames(run, writer, _PINGS_BEFORE_A_CHUNK * ping), ping=ping, sep="\n")
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._run.cancel()


async def _frames(run: Run, writer: Writer, patience: float) -> AsyncIterator[Frame]:
    frames, ended = writer.opening(), False
    while True:
        for frame in frames:
            yield frame
        if ended:
            return
        try:
            async with asyncio.timeout(patience):
                event = await run.next_event()
            frames, ended = writer.frames(event), isinstance(event, Usage)
        except TimeoutError:
            frames = iter([writer.keep_alive()])
        except RequestError as error:
            frames, ended = writer.failure(error), True
