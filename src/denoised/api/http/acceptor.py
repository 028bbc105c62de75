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

from denoised.api.http.capacity import Capacity
from denoised.api.http.connections import Connection
from denoised.host import system

_MOST_CONNECTIONS = 10_000  # each takes memory too
_FEWEST_CONNECTIONS = 4
_LEAST_RESERVE = 48  # for the model's file, the engine's restart, grammar workers, logs and imports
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


class Acceptor(Capacity):
    """The capacity of a server that holds its own connections, and can close idle ones."""

    def __init__(self, most_connections: int) -> None:
        super().__init__(most_connections)
        self._most = most_connections
        self._open: dict[Connection, tuple[socket.socket, asyncio.Task[None]]] = {}

    def is_full(self, posts: int) -> bool:
        if not super().is_full(posts):
            return False
        # A POST whose body has stalled does not count, as its connection can be closed.
        busy = [connection for connection in self._open if not connection.is_idle]
        return len(busy) > self.most_requests

    async def accept(
        self,
        listener: socket.socket,
        new_connection: Callable[[], Connection],
        tls: SSLContext | None,
    ) -> NoReturn:
        listener.setblocking(False)
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:
                continue  # the client left while it waited
            except OSError as error:  # such as a whole system that is out of descriptors
                system.warn_once(f"cannot accept a connection: {system.reason(error)}")
                await self._close_idlest()
                continue
            while len(self._open) >= self._most:
                await self._close_idlest()
            connection = new_connection()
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

    async def _close_idlest(self) -> None:
        """Closes the connection that has been idle for longest. With none, waits a moment."""
        count = len(self._open)
        oldest = self._longest_idle()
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
