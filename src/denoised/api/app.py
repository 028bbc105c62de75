"""The routes."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from denoised import __version__
from denoised.api import chat, completions
from denoised.api.errors import error_response
from denoised.api.exchange import exchange
from denoised.api.identity import RequestIds
from denoised.errors import InvalidRequest, RequestError
from denoised.serving.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="denoised", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(RequestIds)

    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> JSONResponse:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> JSONResponse:
        response = error_response(InvalidRequest(error.detail), error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await exchange(http, service, chat.ChatBody, chat.ChatWriter)

    @app.post("/v1/completions")
    async def text_completions(http: Request) -> Response:
        return await exchange(
            http, service, completions.CompletionBody, completions.CompletionWriter
        )

    @app.post("/completion")
    async def plain_completion(http: Request) -> Response:
        return await exchange(
            http, service, completions.PlainCompletionBody, completions.PlainCompletionWriter
        )

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = service.station.model
        file = model.description.file
        entry = {
            "id": model.name,
            "object": "model",
            "created": int(file.path.stat().st_mtime),
            "owned_by": "local",
            "architecture": file.architecture,
            "path": str(file.path),
        }
        return {"object": "list", "data": [entry]}

    @app.get("/health")
    async def health() -> dict[str, str]:
        _ = service.station
        return {"status": "ok"}

    @app.get("/memory")
    async def memory() -> dict[str, Any]:
        return service.memory()

    return app
