"""Gives every exchange an `x-request-id`: the client's own, if it sent a sane one."""

import re
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from denoised.api.http.state import state_of
from denoised.telemetry.trace import Caller

# The names under which the SDKs of OpenAI, Anthropic and TypeSafe read the id.
ID_HEADERS = "x-request-id", "request-id", "x-typesafe-request-id"

_SANE = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)
_LONGEST_USER_AGENT = 200


def caller_of(scope: Scope) -> Caller:
    state = state_of(scope)
    headers = Headers(scope=scope)
    retries = headers.get("x-stainless-retry-count", "")  # the OpenAI SDK's
    return Caller(
        x_request_id=state.request_id,
        user_agent=headers.get("user-agent", "")[:_LONGEST_USER_AGENT],
        retry_count=int(retries) if re.fullmatch("[0-9]{1,4}", retries) else 0,
        key=state.key,
    )


class RequestIds:
    # Plain ASGI, because Starlette's BaseHTTPMiddleware can hide a client's departure.
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _SANE.fullmatch(given) else uuid.uuid4().hex
        state_of(scope).request_id = request_id

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(dict.fromkeys(ID_HEADERS, request_id))
            await send(message)

        return await self._app(scope, receive, send_with_id)
