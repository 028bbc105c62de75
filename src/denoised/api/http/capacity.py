"""Accepts only as many connections as leave descriptors for the rest of the server.

asyncio's own listener would accept a whole burst, and start its TLS handshakes, before we saw one.
"""

import asyncio
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext
from typing import NoReturn

from starlette.types import ASGIApp, Receive, Scope, Send

from denoised.api.errors import error_response
from denoised.api.http.connections import Connection
from denoised.api.http.identity import caller_of
from denoised.errors import TooManyConnections
from denoised.host import system
from denoised.telemetry.recorder import Recorder

_MOST_CONNECTIONS = 10_000  # each takes memory too
_FEWEST_CONNECTIONS = 4
_LEAST_RESERVE = 48  # for the model's file, the engine's restart, grammar workers, logs and imports
_MOST_SPARE = 64
_GRACE_SECONDS = 0.25  # for a client that has just connected to send its request


def most_connections() -> int:
    """Raises the limit on descriptors as far as it goes, and returns the connections' share."""
    if sys.platform == "win32":
        return _MOST_CONNECTIONS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, max(soft, 10_240)):  # macOS may refuse its own hard limit
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
            break
    share = soft - max(_LEAST_RESERVE, soft // 8)
    return min(max(share, _FEWEST_CONNECTIONS), _MOST_CONNECTIONS)


class Capacity:
    def __init__(self, most: int) -> None:
        self._most = most
        # The rest stay free for health checks, and to tell clients that we are full.
        self.most_requests = most - min(most // 4, _MOST_SPARE)
        self._open: dict[Connection, tuple[socket.socket, asyncio.Task[None]]] = {}

    @property
    def answering(self) -> int:
        return sum(not connection.is_idle for connection in self._open)

    async def accept(
        self, listener: socket.socket, new: Callable[[], Connection], tls: SSLContext | None
    ) -> NoReturn:
        listener.setblocking(False)
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:
                continue  # it left while it waited
            except OSError as error:  # such as a whole system that is out of descriptors
                system.warn_once(f"cannot accept a connection: {system.reason(error)}")
                await self._shed()
                continue
            while len(self._open) >= self._most:
                await self._shed()
            connection = new()
            task = asyncio.create_task(self._hold(client, connection, tls))
            self._open[connection] = client, task

    async def _hold(
        self, client: socket.socket, connection: Connection, tls: SSLContext | None
    ) -> None:
        loop = asyncio.get_running_loop()
        try:
            with suppress(OSError):  # a failed handshake
                await loop.connect_accepted_socket(lambda: connection, client, ssl=tls)
                await connection.lost.wait()
        finally:
            del self._open[connection]

    async def _shed(self) -> None:
        """Closes the connection that has been idle for longest. With none, it waits a moment."""
        count, oldest = len(self._open), self._longest_idle()
        if not oldest or time.monotonic() - oldest.active_at < _GRACE_SECONDS:
            await asyncio.sleep(_GRACE_SECONDS)
            oldest = self._longest_idle()
        if oldest and len(self._open) == count:
            system.warn_once(f"{count} connections are open, so idle ones are closed for new ones")
            client, task = self._open[oldest]
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)  # below TLS, so that it also ends a handshake
            await asyncio.wait([task], timeout=_GRACE_SECONDS)

    def _longest_idle(self) -> Connection | None:
        idle = (connection for connection in self._open if connection.is_idle)
        return min(idle, key=lambda connection: connection.active_at, default=None)


class RefuseWhenFull:
    """Middleware that refuses a POST which would hold one of the last connections."""

    def __init__(
        self, app: ASGIApp, capacity: Capacity, recorder: Recorder, audited: set[str]
    ) -> None:
        self._app, self._capacity = app, capacity
        self._recorder, self._audited = recorder, audited
        self._posts = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post, most = scope["method"] == "POST", self._capacity.most_requests
        # A POST whose body has stalled does not count, as its connection can be closed.
        if is_post and self._posts >= most and self._capacity.answering > most:
            message = f"the server has connections for only {most} requests; try again soon"
            error = TooManyConnections(message, retry_after=1)
            if scope["path"] in self._audited:
                trace = self._recorder.arrived(scope["path"], caller_of(scope))
                self._recorder.closed(trace, error)
            return await error_response(scope, error)(scope, receive, send)
        self._posts += is_post
        try:
            await self._app(scope, receive, send)
        finally:
            self._posts -= is_post
