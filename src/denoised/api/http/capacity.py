"""Refuses work before the server runs out of connections, so that it can still answer probes."""

from starlette.types import ASGIApp, Receive, Scope, Send

from denoised.api.http.refusals import refusal
from denoised.errors import TooManyConnections
from denoised.telemetry.recorder import Recorder

_MOST_SPARE = 64


class Capacity:
    """How many POSTs may be open at once."""

    def __init__(self, most_connections: int) -> None:
        # Some connections stay free for health checks, and to tell clients that we are full.
        spare = min(most_connections // 4, _MOST_SPARE)
        self.most_requests = most_connections - spare

    def is_full(self, posts: int) -> bool:
        return posts >= self.most_requests


class RefuseWhenFull:
    """Middleware that refuses a POST which would hold one of the last connections."""

    def __init__(self, app: ASGIApp, capacity: Capacity, recorder: Recorder) -> None:
        self._app = app
        self._capacity = capacity
        self._recorder = recorder
        self._posts = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        if self._capacity.is_full(self._posts):
            most = self._capacity.most_requests
            message = f"the server has connections for only {most} requests; try again soon"
            response = refusal(scope, TooManyConnections(message, retry_after=1), self._recorder)
            return await response(scope, receive, send)
        self._posts += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._posts -= 1
