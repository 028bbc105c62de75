"""A Ray Serve application, with a whole server in each replica.

serve run denoised.replicas:build hf_repo=diffusiongemma
"""

import asyncio
import os
from contextlib import nullcontext
from typing import Any

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from denoised.api.app import create_app
from denoised.api.http.capacity import Capacity
from denoised.api.http.keys import Keys
from denoised.serving.service import Service
from denoised.settings import Settings
from denoised.settings.sources import load_settings, options_named
from denoised.telemetry.logs import configure_logs

__all__ = ["build"]

# Above this, Ray queues requests itself, where our admission cannot see or refuse them.
# So a replica refuses a POST just below it.
_MOST_ONGOING = 10_000
_SHUTDOWN_SLACK_SECONDS = 10


def build(arguments: dict[str, Any]) -> Any:
    """Takes `replicas`, `gpus_per_replica`, and any option under its name in a TOML file."""
    options = dict(arguments)
    gpus = float(options.pop("gpus_per_replica", 1))
    replicas = options.pop("replicas", None)
    # Ray's proxy does the listening, so the checks for a server on loopback do not apply.
    defaults = {"host": "0.0.0.0", "require_gpu": gpus > 0}
    settings = load_settings(defaults | options_named(options, "the arguments"), os.environ)
    if replicas is None:
        replicas = max(_gpus_in_cluster() // gpus, 1) if gpus else 1
    deployment = serve.deployment(
        _Replica,
        name="denoised",
        num_replicas=int(replicas),
        ray_actor_options={"num_gpus": gpus},
        max_ongoing_requests=_MOST_ONGOING,
        graceful_shutdown_timeout_s=settings.drain_timeout + _SHUTDOWN_SLACK_SECONDS,
    )
    return deployment.bind(settings, Capacity(_MOST_ONGOING))


def _gpus_in_cluster() -> float:
    # `serve run` calls us before it connects. Disconnect, or it would skip its own options.
    with nullcontext() if ray.is_initialized() else ray.init():
        return float(ray.cluster_resources().get("GPU", 0))


class _Replica:
    async def __init__(self, settings: Settings, capacity: Capacity) -> None:  # type: ignore[misc]
        configure_logs(settings.log_level)
        name = serve.get_replica_context().replica_id.unique_id
        if path := settings.audit_log:
            own_log = path.with_stem(f"{path.stem}.{name}")
            settings = settings.model_copy(update={"audit_log": own_log})
        self._service = Service(settings)
        self._app = create_app(self._service, Keys(settings), capacity)
        self._serving = asyncio.create_task(self._service.serve(f"replica {name}", 0))
        loaded = asyncio.create_task(self._service.loaded.wait())
        await asyncio.wait([self._serving, loaded], return_when=asyncio.FIRST_COMPLETED)
        await self.check_health()

    async def __call__(self, request: Request) -> Response:
        return _Handover(self._app)

    async def check_health(self) -> None:
        """Fails only once the replica has given up restarting its engine, so Ray replaces it."""
        if self._serving.done():
            self._serving.result()

    async def __del__(self) -> None:
        await self._service.drain(self._service.settings.drain_timeout)
        self._serving.cancel()
        await asyncio.wait([self._serving])
        await self._service.recorder.settle()


class _Handover(Response):
    """Hands a request to our app: Ray calls a response with the request's own ASGI channels."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
