"""The one place where an error gets its status and its shape on the wire."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope

from denoised import errors
from denoised.errors import RequestError

_STATUS: dict[type, tuple[int, str]] = {
    errors.InvalidRequest: (400, "invalid_request_error"),
    errors.BodyTooLarge: (413, "invalid_request_error"),
    errors.Unauthorized: (401, "authentication_error"),
    errors.Forbidden: (403, "permission_error"),
    errors.NotFound: (404, "invalid_request_error"),
    errors.QueueFull: (429, "rate_limit_error"),
    errors.ClientLeft: (499, "invalid_request_error"),
    errors.Unavailable: (503, "server_error"),
    errors.DeadlineExceeded: (504, "server_error"),
    RequestError: (500, "server_error"),
}


def status_and_type(error: RequestError) -> tuple[int, str]:
    return next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)


def error_body(error: RequestError) -> dict[str, Any]:
    message = f"{error.message}: {error.detail}" if error.detail else error.message
    kind = status_and_type(error)[1]
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def error_response(scope: Scope, error: RequestError, status: int | None = None) -> JSONResponse:
    """In the shape of the route's dialect, if it has one."""
    shape = scope["app"].state.error_shapes.get(scope["path"], error_body)
    scope["error"] = error.message
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    if isinstance(error, errors.Unauthorized):
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(shape(error), status or status_and_type(error)[0], headers)


def add_error_handlers(app: FastAPI, shapes: dict[str, Callable[[RequestError], Any]]) -> None:
    app.state.error_shapes = shapes

    @app.exception_handler(RequestError)
    async def refused(http: Request, error: RequestError) -> JSONResponse:
        return error_response(http.scope, error)

    @app.exception_handler(HTTPException)
    async def no_such_route(http: Request, error: HTTPException) -> JSONResponse:
        refusal = errors.InvalidRequest(f"{error.detail}; /openapi.json lists the routes")
        response = error_response(http.scope, refusal, error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def failed(http: Request, _: Exception) -> JSONResponse:
        error = RequestError("the server failed unexpectedly; its log has the cause")
        return error_response(http.scope, error)
