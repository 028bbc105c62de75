"""The server that a command measures: the one at `--url`, or one that it starts."""

import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from denoised.cli.client.own_server import OwnServer, own_server
from denoised.cli.client.replies import Client
from denoised.cli.options import ClientOptions
from denoised.errors import StartupError
from denoised.settings import Settings

_TIMEOUT = httpx.Timeout(3600, connect=10)


@dataclass(frozen=True)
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
    if not options.url:
        with own_server(arguments, key := key or secrets.token_hex()) as server:
            yield Target(server.url, key, fields | extra, server)
        return
    if settings.model or settings.hf_repo:
        raise StartupError("--url and a model both say what to measure; give one of them")
    fields |= settings.decoding_options() | ({"model": settings.alias} if settings.alias else {})
    yield Target(options.url, key, fields | extra, None)
