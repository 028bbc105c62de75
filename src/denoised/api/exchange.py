"""One generating request over HTTP, from its body to its last byte."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from denoised.api.dialects.live import LiveWriter
from denoised.api.dialects.writer import Frame, Writer
from denoised.api.http.identity import caller_of
from denoised.api.http.limiter import BodyReader
from denoised.errors import ClientLeft, RequestError
from denoised.serving.events import Event, Usage
from denoised.serving.run import Run, as_request_error
from denoised.serving.service import Service

Result = TypeVar("Result")

# A queued stream keeps its status open this long, so that a quick refusal is a real status.
HOLD_STATUS_SECONDS = 3.0
_PINGS_BEFORE_A_CHUNK = 3


async def exchange(
    http: HttpRequest,
    service: Service,
    reader: BodyReader,
    shape: Any,
    make_writer: Callable[..., Any],
) -> Response:
    trace = service.recorder.arrived(http.scope["path"], caller_of(http.scope))
    try:
        body = await reader.read(http, shape)
        request = await reader.work(lambda: body.to_request(service.settings))
        writer = make_writer(body, request, service.state.model.name)
        writer = LiveWriter(writer) if request.diffusing else writer
        run = service.start(request, trace)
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
