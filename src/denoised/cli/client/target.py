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
    """A server of our own gets `arguments`. Any other gets the decoding options in each request."""
    fields: dict[str, Any] = {"max_tokens": settings.max_tokens or usual_limit}
    extra = options.extra_body or {}
    key = settings.api_key[0] if settings.api_key else ""
    has_model = settings.model or settings.hf_repo
    # Only the flag counts. A port in a file or a variable is that of a server which may be running.
    has_port = any(argument.startswith("--port=") for argument in arguments)
    port = settings.port if has_port else 0

    url = options.url
    if url and port:
        raise StartupError("--url and --port both say where the server is; give one of them")
    if url and has_model:
        raise StartupError("--url and a model both say what to measure; give one of them")
    if port and not has_model and _is_listening(settings.host, port):
        url = str(httpx.URL(scheme="http", host=settings.host, port=port))
        print(f"denoised: using the server that is running at {url}", file=sys.stderr)

    if url:
        fields |= settings.given_decoding_options()
        if settings.alias:
            fields["model"] = settings.alias
        yield Target(url=url, key=key, fields=fields | extra, own=None)
    else:
        key = key or secrets.token_hex()
        with own_server(arguments, key, port) as server:
            yield Target(url=server.url, key=key, fields=fields | extra, own=server)


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=5):
        return True
    return False
