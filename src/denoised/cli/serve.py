"""`denoised serve`"""

import asyncio
import errno
import os
import socket

import uvicorn

from denoised import system
from denoised.api.app import create_app
from denoised.errors import StartupError
from denoised.serving.service import Service
from denoised.settings import Settings
from denoised.telemetry.logs import configure_logs, stderr


def serve(settings: Settings) -> None:
    configure_logs(settings.log_level)
    try:
        with _listen(settings.host, settings.port) as listener:
            asyncio.run(_serve(settings, listener))
    finally:
        stderr().flush()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            raise StartupError(f"port {port} is in use; choose another with --port") from None
        reason = os.strerror(number) if number > 0 else "no such host"
        raise StartupError(
            f"cannot listen on {host}:{port}: {reason}; check --host and --port"
        ) from None
    # asyncio sets this only on sockets that it made. Without it, small chunks wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _serve(settings: Settings, listener: socket.socket) -> None:
    service = Service(settings)
    system.on_hangup(service.recorder.audit.reopen)
    port = listener.getsockname()[1]
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, access_log=False))
    listening = asyncio.create_task(server.serve([listener]))
    serving = asyncio.create_task(service.serve(f"http://{host}:{port}", port))
    try:
        await asyncio.wait([listening, serving], return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            serving.result()
    finally:
        server.should_exit = True
        serving.cancel()
        await asyncio.gather(listening, serving, return_exceptions=True)
        service.recorder.audit.flush()
