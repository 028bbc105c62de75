"""The server that a command measures: the one at `--url`, or one that it starts."""

import secrets
import socket
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx

from denoised.cli.client.own_server import OwnServer, own_server
from denoised.cli.client.replies import Client
from denoised.cli.options import ClientOptions
from denoised.errors import StartupError
from denoised.settings import Settings

_TIMEOUT = httpx.Timeout(3600, connect=10)


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str
    key: str
    fields: dict[str, Any]  # of every request
    own: OwnServer | None

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        async with httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
            timeout=_TIMEOUT,
            limits=httpx.Limits(max_connections=None),
            # Our own server is on loopback: no proxy reaches it, and no certificate names it.
            verify=not self.own,
            trust_env=not self.own,
        ) as http:
            yield Client(http, self.url.rstrip("/").removesuffix("/v1"), self.fields)


@contextmanager
def target(
    options: ClientOptions, settings: Settings, arguments: Sequence[str], usual_limit: int
) -> Iterator[Target]:
    """`arguments` are for a server of our own. Another gets the decoding options as fields."""
    fields: dict[str, Any] = {"max_tokens": settings.max_tokens or usual_limit}
    key, extra = next(iter(settings.api_key), ""), options.extra_body or {}
    url, has_model = options.url, settings.model or settings.hf_repo
    # Only the flag counts. A port in a file or a variable is that of a server which may be running.
    port = settings.port if any(each.partition("=")[0] == "--port" for each in arguments) else 0
    if url and port:
        raise StartupError("--url and --port both say where the server is; give one of them")
    if port and not has_model and _is_listening(settings.host, port):
        url = str(httpx.URL(scheme="http", host=settings.host, port=port))
        print(f"denoised: using the server that is running at {url}", file=sys.stderr)
    if not url:
        with own_server(arguments, key := key or secrets.token_hex(), port) as server:
            yield Target(url=server.url, key=key, fields=fields | extra, own=server)
        return
    if has_model:
        raise StartupError("--url and a model both say what to measure; give one of them")
    fields |= settings.given_decoding_options() | (
        {"model": settings.alias} if settings.alias else {}
    )
    yield Target(url=url, key=key, fields=fields | extra, own=None)


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=5):
        return True
    return False
