"""`denoised serve`: opens the socket, handles signals, and shuts down in order."""

import asyncio
import errno
import os
import socket
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any

import structlog
import uvicorn
from starlette.types import ASGIApp

from denoised.api.app import create_app
from denoised.api.dialects.dialect import Dialect
from denoised.api.http.acceptor import Acceptor, most_connections
from denoised.api.http.connections import protocol_with_deadlines
from denoised.api.http.keys import Keys
from denoised.errors import StartupError
from denoised.host import system
from denoised.serving.service import Service
from denoised.settings import Settings
from denoised.telemetry.logs import configure_logs, stderr

log = structlog.get_logger()

_LAST_BYTES_SECONDS = 5  # for clients to read what is already written


class _Server(uvicorn.Server):
    """A uvicorn server that keeps listening after a signal, to answer 503 while it drains."""

    def __init__(self, config: uvicorn.Config, acceptor: Acceptor) -> None:
        super().__init__(config)
        self._acceptor = acceptor
        self._loop = asyncio.get_running_loop()
        self.signals: asyncio.Queue[int] = asyncio.Queue()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # we accept the connections ourselves
        (listener,) = sockets or []
        protocol: Any = self.config.http_protocol_class
        new_connection = partial(protocol, self.config, self.server_state, self.lifespan.state)
        accepting = self._acceptor.accept(listener, new_connection, self.config.ssl)
        self._accepting = asyncio.create_task(accepting)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        # uvicorn would cancel a stalled reader's task, and log that with a traceback.
        timer = self._loop.call_later(_LAST_BYTES_SECONDS, self._cut_off)
        await super().shutdown(sockets)
        timer.cancel()
        if tasks := self.server_state.tasks:  # after a second signal, uvicorn does not wait
            self._cut_off()
            await asyncio.wait(tasks, timeout=_LAST_BYTES_SECONDS)

    def _cut_off(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self.signals.put_nowait, sig)


def serve(settings: Settings, more_dialects: Sequence[Dialect] = ()) -> int:
    """Serves until a signal or a fatal error, and returns the exit status."""
    settings = _with_default_host(settings)
    configure_logs(settings.log_level)
    try:
        with _listen(settings.host, settings.port) as listener:
            return asyncio.run(_serve(settings, listener, more_dialects))
    finally:
        stderr().flush()


def _with_default_host(settings: Settings) -> Settings:
    """Only an address that the user has named may be open to anyone."""
    host = settings.default_host
    if not host or "host" in settings.model_fields_set:
        return settings
    if not settings.requires_key:
        raise StartupError(
            f"with no API key, anyone who can reach {host} could use this server; set "
            f"DENOISED_API_KEY, or give --host {host} if it is meant to be open"
        )
    return settings.model_copy(update={"host": host})


def _listen(host: str, port: int) -> socket.socket:
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(candidates)  # IPv4 sorts first
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            raise StartupError(f"port {port} is in use; choose another with --port") from None
        reason = os.strerror(number) if number > 0 else "no such host"
        advice = "check --host and --port"
        raise StartupError(f"cannot listen on {host}:{port}: {reason}; {advice}") from None
    # asyncio sets this only on sockets that it made. Without it, small chunks wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    system.keep_little_unsent(listener)
    return listener


def _configuration(app: ASGIApp, settings: Settings) -> uvicorn.Config:
    if settings.ssl_key_file and not settings.ssl_cert_file:
        raise StartupError("--ssl-key-file needs --ssl-cert-file too")
    config = uvicorn.Config(
        app,
        http=protocol_with_deadlines(settings.client_timeout),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=settings.keep_alive_timeout,
        timeout_graceful_shutdown=2 * _LAST_BYTES_SECONDS,
        ssl_certfile=settings.ssl_cert_file,
        ssl_keyfile=settings.ssl_key_file,
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(f"cannot use --ssl-cert-file and --ssl-key-file: {error}") from None
    return config


async def _serve(
    settings: Settings, listener: socket.socket, more_dialects: Sequence[Dialect]
) -> int:
    acceptor = Acceptor(most_connections())
    service = Service(settings)
    keys = Keys(settings)
    app = create_app(service, keys, acceptor, more_dialects)
    server = _Server(_configuration(app, settings), acceptor)

    def reopen_files() -> None:
        service.recorder.audit.reopen()
        keys.reload()

    system.on_hangup(reopen_files)
    port = listener.getsockname()[1]
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    scheme = "https" if settings.ssl_cert_file else "http"
    url = f"{scheme}://{host}:{port}"
    listening = asyncio.create_task(server.serve([listener]))
    serving = asyncio.create_task(service.serve(url, port))
    draining = asyncio.create_task(_drain_on_signal(server, service))
    try:
        tasks = [listening, serving, draining]
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return ended.pop().result() or 0
    finally:
        draining.cancel()
        serving.cancel()
        await asyncio.wait([serving])
        server.should_exit = True
        await listening
        await service.recorder.settle()


async def _drain_on_signal(server: _Server, service: Service) -> int:
    """Drains after a first signal, stops at a second, and returns the exit status."""
    await server.signals.get()
    log.info("finishing the running requests; a second Ctrl-C or SIGTERM ends them at once")
    drained = asyncio.create_task(service.drain(service.settings.drain_timeout))
    second = asyncio.create_task(server.signals.get())
    await asyncio.wait([drained, second], return_when=asyncio.FIRST_COMPLETED)
    if not second.done():
        return 0
    server.force_exit = True
    return 128 + second.result()  # as a shell reports death by that signal
