"""The ASGI application: the dialects, and the middleware around them."""

from collections.abc import Sequence

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from denoised._version import find_version
from denoised.api.dialects.absent import ABSENT
from denoised.api.dialects.anthropic.routes import ANTHROPIC
from denoised.api.dialects.dialect import Dialect
from denoised.api.dialects.llama_server.routes import LLAMA_SERVER
from denoised.api.dialects.ollama.routes import OLLAMA
from denoised.api.dialects.openai import OPENAI
from denoised.api.dialects.rendering import RENDERING
from denoised.api.dialects.responses.routes import RESPONSES
from denoised.api.dialects.systemone import SYSTEM_ONE
from denoised.api.http.access import Access
from denoised.api.http.capacity import Capacity, RefuseWhenFull
from denoised.api.http.console import Console
from denoised.api.http.identity import ID_HEADERS, RequestIds
from denoised.api.http.keys import Keys
from denoised.api.http.paths import Paths, Policies
from denoised.api.http.refusals import add_error_handlers
from denoised.api.http.state import UntilSent
from denoised.api.monitoring import monitoring
from denoised.api.page import playground
from denoised.api.routing import add_dialects
from denoised.serving.service import Service
from denoised.telemetry.logs import on_terminal

DIALECTS = [OPENAI, RESPONSES, ANTHROPIC, LLAMA_SERVER, OLLAMA, RENDERING, SYSTEM_ONE, ABSENT]


def create_app(
    service: Service, keys: Keys, capacity: Capacity, more_dialects: Sequence[Dialect] = ()
) -> FastAPI:
    dialects = [*DIALECTS, *more_dialects, monitoring(service.settings)]
    if service.settings.playground:
        dialects.append(playground())
    app = FastAPI(
        title="denoised",
        version=find_version(),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    policies = add_dialects(app, service, dialects)
    add_error_handlers(app)
    _add_middleware(app, service, keys, capacity, policies)
    return app


def _add_middleware(
    app: FastAPI, service: Service, keys: Keys, capacity: Capacity, policies: Policies
) -> None:
    """Adds the middleware from the innermost to the outermost."""
    settings = service.settings
    app.add_middleware(UntilSent)
    # The two that refuse are inside the rest, so their refusals have CORS headers and an id.
    app.add_middleware(RefuseWhenFull, capacity, service.recorder)
    app.add_middleware(Access, settings, keys, service.recorder)
    if settings.cors_origin:
        # This is outside `Access`, as a browser's preflight comes without a key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[*ID_HEADERS, "retry-after"],
        )
    app.add_middleware(RequestIds)
    if on_terminal():
        app.add_middleware(Console)
    app.add_middleware(Paths, settings.api_prefix, policies)
