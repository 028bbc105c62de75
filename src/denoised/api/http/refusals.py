"""Sends an error as a reply, in the shape of the route's dialect."""

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from denoised.api.errors import status_and_type
from denoised.api.http.identity import caller_of
from denoised.api.http.state import state_of
from denoised.errors import InvalidRequest, RequestError, Unauthorized
from denoised.telemetry.recorder import Recorder


def refusal(scope: Scope, error: RequestError, recorder: Recorder) -> JSONResponse:
    """Returns the reply to a request that middleware keeps from its route, and records that."""
    if state_of(scope).policy.is_audited:
        trace = recorder.arrived(scope["path"], caller_of(scope))
        recorder.closed(trace, error)
    return _error_response(scope, error)


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(http: Request, error: RequestError) -> JSONResponse:
        return _error_response(http.scope, error)

    @app.exception_handler(HTTPException)
    async def no_such_route(http: Request, miss: HTTPException) -> JSONResponse:
        error = InvalidRequest(f"{miss.detail}; /openapi.json lists the routes")
        response = _error_response(http.scope, error)
        response.status_code = miss.status_code
        response.headers.update(miss.headers or {})
        return response

    @app.exception_handler(Exception)
    async def failed(http: Request, _: Exception) -> JSONResponse:
        error = RequestError("the server failed unexpectedly; its log has the cause")
        return _error_response(http.scope, error)


def _error_response(scope: Scope, error: RequestError) -> JSONResponse:
    state = state_of(scope)
    state.error_message = error.message
    headers = {}
    if error.retry_after:
        headers["Retry-After"] = str(error.retry_after)
    if isinstance(error, Unauthorized):
        headers["WWW-Authenticate"] = "Bearer"
    status, _ = status_and_type(error)
    return JSONResponse(state.policy.errors.body(error), status, headers)
