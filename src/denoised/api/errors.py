"""The one place where an error gets its status, and the shape that it has by default."""

from collections.abc import Callable
from dataclasses import dataclass

from denoised import errors
from denoised.api.schemas import Json, object_schema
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


@dataclass(frozen=True, kw_only=True)
class ErrorShape:
    """How a dialect writes an error."""

    body: Callable[[RequestError], Json]
    schema: Json  # of that body, for /openapi.json


def status_and_type(error: RequestError) -> tuple[int, str]:
    return next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)


def full_message(error: RequestError) -> str:
    """Returns the message for the client. Its detail may quote the request, so never log it."""
    return f"{error.message}: {error.detail}" if error.detail else error.message


def openai_error(error: RequestError) -> Json:
    _, kind = status_and_type(error)
    message = full_message(error)
    body: Json = {"message": message, "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, errors.ContextLengthExceeded) and error.numbers:
        # llama-server's clients read these.
        body["n_prompt_tokens"] = error.numbers["needed_tokens"]
        body["n_ctx"] = error.numbers["context_tokens"]
    return {"error": body}


OPENAI_ERRORS = ErrorShape(
    body=openai_error,
    schema=object_schema(error=object_schema(message="string", type="string")),
)
