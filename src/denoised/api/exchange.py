"""One generating request over HTTP, from its body to its last byte."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response
from sse_starlette import EventSourceResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from denoised.api.bodies import parse_body
from denoised.api.writer import Frame, Writer
from denoised.errors import ClientLeft, RequestError
from denoised.serving.events import Event
from denoised.serving.run import Run
from denoised.serving.service import Service

Result = TypeVar("Result")

# A queued stream keeps its status open this long, so that a quick refusal is a real status.
HOLD_STATUS_SECONDS = 3.0
PING_SECONDS = 10


async def exchange(
    http: HttpRequest, service: Service, shape: Any, make_writer: Callable[..., Writer]
) -> Response:
    trace = service.recorder.arrived(http.scope["path"], http.scope["request_id"])
    try:
        body = parse_body(await _read(http), shape)
        writer = make_writer(body, service.station.model.name)
        run = service.start(body.to_request(), trace)
    except RequestError as error:
        service.recorder.closed(trace, error)
        raise
    if not body.stream:
        return JSONResponse(writer.whole(await _while_connected(http, run, _collect(run))))
    await _while_connected(http, run, _admission(run))
    return _Stream(run, writer)


async def _read(http: HttpRequest) -> bytes:
    try:
        return await http.body()
    except ClientDisconnect:
        raise ClientLeft("the client left before it had sent its request") from None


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
    def __init__(self, run: Run, writer: Writer) -> None:
        super().__init__(_frames(run, writer), ping=PING_SECONDS, sep="\n")
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._run.cancel()


async def _frames(run: Run, writer: Writer) -> AsyncIterator[Frame]:
    for frame in writer.opening():
        yield frame
    try:
        async for event in run.events():
            for frame in writer.frames(event):
                yield frame
    except RequestError as error:
        for frame in writer.failure(error):
            yield frame
