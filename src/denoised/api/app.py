"""The routes."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Scope

from denoised._version import find_version
from denoised.api.dialects.anthropic.body import MessagesBody
from denoised.api.dialects.anthropic.writer import MessagesWriter, messages_error
from denoised.api.dialects.chat import ChatBody, ChatWriter
from denoised.api.dialects.completions import CompletionBody, CompletionWriter, FimWriter
from denoised.api.dialects.dialect import Dialect, Json
from denoised.api.dialects.llama_server import tokens
from denoised.api.dialects.llama_server.completion import (
    InfillBody,
    LlamaServerWriter,
    PlainCompletionBody,
    PlainCompletionWriter,
)
from denoised.api.dialects.responses.body import ResponsesBody
from denoised.api.dialects.responses.writer import ResponsesWriter
from denoised.api.dialects.systemone import DecisionBody, DecisionWriter
from denoised.api.errors import add_error_handlers
from denoised.api.exchange import exchange
from denoised.api.http.access import Access
from denoised.api.http.console import Console
from denoised.api.http.identity import ID_HEADERS, RequestIds, caller_of
from denoised.api.http.keys import Keys
from denoised.api.http.limiter import BodyLimiter, BodyReader, UntilSent
from denoised.api.http.paths import Paths
from denoised.api.http.replies import json_response
from denoised.api.openapi import CHOICES, MESSAGE, RESPONSE, Document, shape
from denoised.api.page import add_page
from denoised.errors import NotFound, RequestError
from denoised.serving.service import Service
from denoised.serving.state import ServerState
from denoised.telemetry.logs import on_terminal
from denoised.telemetry.metrics import CONTENT_TYPE

_CHAT = Dialect(body=ChatBody, writer=ChatWriter, reply=CHOICES)
_RESPONSE = Dialect(body=ResponsesBody, writer=ResponsesWriter, reply=RESPONSE)
_OBJECT = shape()  # `response_fields` can leave out any key
DIALECTS = {
    "/v1/chat/completions": ("A chat completion", _CHAT),
    "/chat/completions": ("The same", _CHAT),
    "/v1/responses": ("A response", _RESPONSE),
    "/responses": ("The same", _RESPONSE),
    "/v1/messages": (
        "A message of Anthropic's API",
        Dialect(body=MessagesBody, writer=MessagesWriter, reply=MESSAGE, error_body=messages_error),
    ),
    "/v1/completions": (
        "A text completion",
        Dialect(body=CompletionBody, writer=CompletionWriter, reply=CHOICES),
    ),
    "/v1/fim/completions": (
        "The same, as Mistral has it",
        Dialect(body=CompletionBody, writer=FimWriter, reply=CHOICES),
    ),
    "/completions": (
        "The same, as llama-server has it",
        Dialect(body=PlainCompletionBody, writer=LlamaServerWriter, reply=_OBJECT),
    ),
    "/completion": (
        "The same, as llama-diffusion-http has it",
        Dialect(body=PlainCompletionBody, writer=PlainCompletionWriter, reply=_OBJECT),
    ),
    "/infill": (
        "The text between two others",
        Dialect(body=InfillBody, writer=LlamaServerWriter, reply=_OBJECT),
    ),
    "/v1/systemone": (
        "Probabilities for typed questions",
        Dialect(
            body=DecisionBody, writer=DecisionWriter, reply=shape(answers="object", usage="object")
        ),
    ),
}
_COUNT, _COUNT_MESSAGES = shape(input_tokens="integer"), "/v1/messages/count_tokens"
_TOKENISING: list[tuple[str, str, Any, Json]] = [
    ("/tokenize", "The tokens of a text", tokens.TokenizeBody, shape(tokens="array")),
    ("/detokenize", "The text of some tokens", tokens.DetokenizeBody, shape(content="string")),
    ("/apply-template", "The prompt of a chat", tokens.ApplyTemplateBody, shape(prompt="string")),
    (_COUNT_MESSAGES, "The length of a message's prompt", tokens.CountMessagesBody, _COUNT),
    ("/v1/responses/input_tokens", "The same, of a response", tokens.CountResponsesBody, _COUNT),
    ("/responses/input_tokens", "The same", tokens.CountResponsesBody, _COUNT),
]


def create_app(service: Service, keys: Keys) -> FastAPI:
    app = FastAPI(
        title="denoised",
        version=find_version(),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.openapi = document = Document(app)  # type: ignore[method-assign]
    shapes = {path: each.error_body for path, (_, each) in DIALECTS.items()}
    add_error_handlers(app, shapes | {_COUNT_MESSAGES: messages_error})
    _add_middleware(app, service, keys, add_page(app) if service.settings.playground else set())
    limiter = BodyLimiter(service.settings, service.workers)
    for path, (summary, dialect) in DIALECTS.items():
        described = document.route(summary, dialect.reply, dialect.body)
        app.post(path, **described)(_generating(service, limiter, dialect))
    for path, summary, body, reply in _TOKENISING:
        app.post(path, **document.route(summary, reply, body))(_tokenising(service, limiter, body))
    _add_readings(app, document, service)
    return app


def _add_middleware(app: FastAPI, service: Service, keys: Keys, page: set[str]) -> None:
    """The last one added is the outermost. A browser's preflight comes without a key."""
    settings, recorder = service.settings, service.recorder

    def refused(scope: Scope, error: RequestError) -> None:
        if scope["path"] in DIALECTS:
            recorder.closed(recorder.arrived(scope["path"], caller_of(scope)), error)

    app.add_middleware(UntilSent)
    app.add_middleware(Access, settings, keys, page, refused)
    if settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[*ID_HEADERS, "retry-after"],
        )
    app.add_middleware(RequestIds)
    if on_terminal():
        app.add_middleware(
            Console,
            quiet={*page, "/health", "/v1/health", "/livez", "/memory", "/metrics", "/props"},
        )
    app.add_middleware(Paths, settings.api_prefix, app.routes)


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
    listing, status = shape(object="string", data="array"), shape(status="string")

    @app.get("/models", **document.route("The same", listing))
    @app.get("/v1/models", **document.route("The one model", listing))
    async def models() -> Json:
        entry = _model_entry(service.state)
        day = datetime.fromtimestamp(entry["created"], UTC).date().isoformat()
        # TypeSafe's SDK reads `models`.
        card = {"name": entry["id"], "description": entry["architecture"], "release_date": day}
        return {"object": "list", "data": [entry], "models": [card]}

    @app.get(
        "/v1/models/{name:path}",
        **document.route("The model", shape(id="string", created="integer")),
    )
    async def model(name: str) -> Json:
        if name != service.state.model.name:
            raise NotFound("this server's one model is listed at /v1/models", param="model")
        return _model_entry(service.state)

    @app.get(
        "/props", **document.route("What llama-server's clients ask", shape(total_slots="integer"))
    )
    async def props() -> Json:
        return _properties(service.state)

    @app.get("/v1/health", **document.route("The same", status))
    @app.get("/health", **document.route("Whether requests can be served", status))
    async def health() -> Json:
        if problem := service.unhealthy():
            raise problem
        return {"status": "ok"}

    @app.get("/livez", **document.route("That the process lives", status))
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


def _properties(state: ServerState) -> Json:
    server, model, settings = state.accounting.server, state.model, state.preparer.settings
    limit, vocabulary = (
        max(settings.max_tokens or 0, 0) or server.usual_limit or -1,
        model.tokenizer.vocabulary,
    )
    sampling = {name: getattr(server.decoding, name) for name in ("temperature", "top_k", "top_p")}
    return {
        "default_generation_settings": {
            "n_ctx": server.longest,
            "params": {"n_predict": limit, "max_tokens": limit, **sampling},
        },
        "total_slots": max(state.accounting.budget.pool_size, 1),
        "model_alias": server.name,
        "model_path": server.path,
        "chat_template": model.template.source,
        "chat_template_caps": dict.fromkeys(
            ("supports_tools", "supports_tool_calls"), model.renderer.has_tools
        ),
        "bos_token": vocabulary.spelling(vocabulary.bos),
        "eos_token": vocabulary.spelling(vocabulary.eos),
        "modalities": {"vision": False, "audio": False},
        "build_info": f"denoised {find_version()}",
        "is_sleeping": False,
    }
