"""One generating request over HTTP, from its body to its last byte."""

import asyncio
from contextlib import suppress

from fastapi import Request as HttpRequest
from fastapi.responses import Response

from denoised.api.dialects.dialect import GeneratingRoute
from denoised.api.dialects.writer import WholeWriter, Writer
from denoised.api.framing import Framing
from denoised.api.http.bodies import within
from denoised.api.http.departure import while_connected
from denoised.api.http.identity import caller_of
from denoised.api.http.limiter import BodyReader
from denoised.api.http.replies import json_response
from denoised.api.http.state import state_of
from denoised.api.stream import Stream
from denoised.errors import ClientLeft, InvalidRequest, as_request_error
from denoised.serving.events import Event
from denoised.serving.request import Decide, Request
from denoised.serving.run import Run
from denoised.serving.service import Service
from denoised.settings import Settings

# A queued stream holds back its headers this long, so that a quick refusal gets a real status code.
_HOLD_STATUS_SECONDS = 3.0
_FEW_EVENTS = 256  # a reply with more is written in a thread


async def exchange(
    http: HttpRequest,
    service: Service,
    reader: BodyReader,
    route: GeneratingRoute,
    framing: Framing,
) -> Response:
    state = state_of(http.scope)
    caller = caller_of(http.scope)
    trace = service.recorder.arrived(http.scope["path"], caller)
    state.trace = trace
    try:
        body = await reader.read(route.body, service.sees_images)
        given = await reader.work(body.to_request)
        _check_limits(given, service.settings)
        request = service.state.resolver.resolve(given, is_large=reader.large)
        writer = route.writer(body, request, service.state.model.name)
        run = service.start(request, caller, trace)
    except asyncio.CancelledError:
        service.recorder.closed(trace, ClientLeft("the connection was closed"))
        raise
    except BaseException as error:
        refusal = as_request_error(error)
        service.recorder.closed(trace, refusal)
        raise refusal from None
    unsent = service.backlog.open(run.cancel)
    run.on_part = unsent.add
    state.until_sent.callback(unsent.close)
    state.until_sent.callback(run.written)
    if request.format.stream and isinstance(writer, Writer):
        await while_connected(http, _admission(run))
        stream = Stream(
            run=run,
            request=request,
            writer=writer,
            framing=framing,
            unsent=unsent,
            ping_seconds=service.settings.sse_ping_interval,
        )
        return stream.response()
    events = await while_connected(http, _collect(run))
    return await _whole_reply(run, writer, events)


async def _whole_reply(run: Run, writer: WholeWriter, events: list[Event]) -> Response:
    try:
        if len(events) <= _FEW_EVENTS:
            reply = writer.whole(events)
        else:
            reply = await asyncio.to_thread(writer.whole, events)
        return await json_response(reply, run.written)
    except Exception as error:
        failure = as_request_error(error)
        run.written(failure)
        raise failure from None


def _check_limits(request: Request, settings: Settings) -> None:
    if isinstance(request, Decide):
        return
    if chat := request.prompts.chat:
        within(settings, "max_tools", len(chat.tools) + len(chat.later_tools), "tools")
    within(settings, "max_choices", request.prompts.all_choices, "n")
    if request.format.stream and not settings.streaming:
        raise InvalidRequest("stream: this server has streaming turned off", param="stream")


async def _collect(run: Run) -> list[Event]:
    return [event async for event in run.events()]


async def _admission(run: Run) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_HOLD_STATUS_SECONDS):
            await run.next_event()
