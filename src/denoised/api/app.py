"""The routes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Scope

from denoised import __version__
from denoised.api.dialects import tokens
from denoised.api.dialects.chat import ChatBody, ChatWriter
from denoised.api.dialects.completions import (
    CompletionBody,
    CompletionWriter,
    PlainCompletionBody,
    PlainCompletionWriter,
)
from denoised.api.dialects.dialect import Dialect, Json
from denoised.api.dialects.responses.body import ResponsesBody
from denoised.api.dialects.responses.writer import ResponsesWriter
from denoised.api.errors import add_error_handlers
from denoised.api.exchange import exchange
from denoised.api.http.access import Access, Keys
from denoised.api.http.identity import RequestIds, caller_of
from denoised.api.http.limiter import BodyLimiter, BodyReader, UntilSent
from denoised.api.http.replies import json_response
from denoised.api.openapi import CHOICES, RESPONSE, Document, shape
from denoised.api.page import add_page
from denoised.errors import NotFound, RequestError
from denoised.serving.service import Service
from denoised.serving.state import ServerState
from denoised.telemetry.metrics import CONTENT_TYPE

_CHAT = Dialect(ChatBody, ChatWriter, CHOICES)
_COMPLETION = Dialect(CompletionBody, CompletionWriter, CHOICES)
_PLAIN_COMPLETION = Dialect(PlainCompletionBody, PlainCompletionWriter, CHOICES)
DIALECTS = {
    "/v1/chat/completions": ("A chat completion", _CHAT),
    "/v1/completions": ("A text completion", _COMPLETION),
    "/v1/fim/completions": ("The same, by the name that clients of infill use", _COMPLETION),
    "/completion": ("The same, as llama-diffusion-http has it", _PLAIN_COMPLETION),
    "/v1/responses": ("A response", Dialect(ResponsesBody, ResponsesWriter, RESPONSE)),
}
_TOKENISING: list[tuple[str, str, Any, Json]] = [
    ("/tokenize", "The tokens of a text", tokens.TokenizeBody, shape(tokens="array")),
    ("/detokenize", "The text of some tokens", tokens.DetokenizeBody, shape(content="string")),
    ("/apply-template", "The prompt of a chat", tokens.ApplyTemplateBody, shape(prompt="string")),
]


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="denoised", version=__version__, docs_url=None, redoc_url=None)
    app.openapi = document = Document(app)  # type: ignore[method-assign]
    add_error_handlers(app, {path: each.error_body for path, (_, each) in DIALECTS.items()})
    _add_middleware(app, service, add_page(app) if service.settings.playground else set())
    limiter = BodyLimiter(service.settings, service.workers)
    for path, (summary, dialect) in DIALECTS.items():
        described = document.route(summary, dialect.reply, dialect.body)
        app.post(path, **described)(_generating(service, limiter, dialect))
    for path, summary, body, reply in _TOKENISING:
        app.post(path, **document.route(summary, reply, body))(_tokenising(service, limiter, body))
    _add_readings(app, document, service)
    return app


def _add_middleware(app: FastAPI, service: Service, page: set[str]) -> None:
    """The last one added is the outermost. A browser's preflight comes without a key."""
    settings, recorder = service.settings, service.recorder

    def refused(scope: Scope, error: RequestError) -> None:
        if scope["path"] in DIALECTS:
            recorder.closed(recorder.arrived(scope["path"], caller_of(scope)), error)

    app.add_middleware(UntilSent)
    app.add_middleware(Access, settings, Keys(settings), page, refused)
    if settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(RequestIds)


def _generating(service: Service, limiter: BodyLimiter, dialect: Dialect) -> Callable[..., Any]:
    async def generate(http: Request) -> Response:
        return await exchange(http, service, BodyReader(limiter, http), dialect)

    return generate


def _tokenising(service: Service, limiter: BodyLimiter, body: Any) -> Callable[..., Any]:
    async def answer(http: Request) -> Response:
        reader = BodyReader(limiter, http)
        asked = await reader.read(body)
        job = partial(asked.answer, service.state.model, service.settings)
        reply, kept = await reader.in_thread(job, asked.param)
        reader.keep(kept)
        return await json_response(reply)

    return answer


def _add_readings(app: FastAPI, document: Document, service: Service) -> None:
    @app.get("/v1/models", **document.route("The one model", shape(object="string", data="array")))
    async def models() -> Json:
        return {"object": "list", "data": [_model_entry(service.state)]}

    @app.get(
        "/v1/models/{name:path}",
        **document.route("The model", shape(id="string", created="integer")),
    )
    async def model(name: str) -> Json:
        if name != service.state.model.name:
            raise NotFound("this server's one model is listed at /v1/models", param="model")
        return _model_entry(service.state)

    @app.get("/health", **document.route("Whether requests can be served", shape(status="string")))
    async def health() -> Json:
        if problem := service.unhealthy():
            raise problem
        return {"status": "ok"}

    @app.get("/livez", **document.route("That the process lives", shape(status="string")))
    async def livez() -> Json:
        return {"status": "ok"}

    @app.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(service.metrics(), media_type=CONTENT_TYPE)

    @app.get(
        "/memory",
        **document.route("Reserved and free memory", shape(status="string", devices="array")),
    )
    async def memory() -> Response:
        return JSONResponse(service.memory())


def _model_entry(state: ServerState) -> Json:
    server = state.accounting.server
    return {
        "id": server.name,
        "object": "model",
        "created": state.model.created,
        "owned_by": "local",
        "architecture": server.architecture,
        "path": server.path,
        # OpenRouter's name for it, and vLLM's.
        "context_length": server.longest,
        "max_model_len": server.longest,
    }
