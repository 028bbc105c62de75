"""Every failure that a user can meet.

DenoisedError
├── StartupError              one line on stderr, and a non-zero exit
│   ├── UsageError
│   ├── FileOverwritten
│   └── UnsupportedByGraph
└── RequestError              an error reply, and a closing audit record
    ├── InvalidRequest
    │   ├── ContextLengthExceeded
    │   ├── NeverFits
    │   ├── InvalidAnswer
    │   └── LimitExceeded
    │       └── BodyTooLarge
    ├── Unauthorized
    ├── Forbidden
    ├── NotFound
    ├── QueueFull
    │   └── IntakeFull
    ├── Unavailable
    │   ├── QueueTimeout
    │   ├── OutOfMemory
    │   ├── NotReady
    │   ├── Restarting
    │   ├── ModelChanged
    │   ├── TooManyConnections
    │   ├── CompilerLost
    │   └── Draining
    ├── DeadlineExceeded
    ├── GenerationFailed
    │   └── EngineLost
    └── ClientLeft
"""

import traceback


class DenoisedError(Exception):
    pass


class StartupError(DenoisedError):
    """The message is one line that says what is wrong and what to do."""


class UsageError(StartupError):
    """The command line cannot be read."""


class FileOverwritten(StartupError):
    """The model's file was written to in place, so the mapped weights can no longer be trusted."""


class UnsupportedByGraph(StartupError):
    """The file uses a feature that the graph back end would not compute as llama.cpp does."""


class RequestError(DenoisedError):
    """`message` and `numbers` are logged, so they never hold a user's text; `detail` may."""

    code = "server_error"

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        detail: str = "",
        numbers: dict[str, int] | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.detail = detail
        self.numbers = numbers or {}
        self.retry_after = retry_after


class InvalidRequest(RequestError):
    code = "invalid_request"


class ContextLengthExceeded(InvalidRequest):
    code = "context_length_exceeded"


class NeverFits(InvalidRequest):
    code = "memory_limit_exceeded"


class InvalidAnswer(InvalidRequest):
    code = "invalid_answer"


class LimitExceeded(InvalidRequest):
    code = "limit_exceeded"


class BodyTooLarge(LimitExceeded):
    code = "body_too_large"


class Unauthorized(RequestError):
    code = "invalid_api_key"


class Forbidden(RequestError):
    code = "forbidden"


class NotFound(RequestError):
    code = "model_not_found"


class NotSupported(NotFound):
    code = "not_supported"


class QueueFull(RequestError):
    code = "queue_full"


class IntakeFull(QueueFull):
    code = "intake_full"


class Unavailable(RequestError):
    pass


class QueueTimeout(Unavailable):
    code = "queue_timeout"


class OutOfMemory(Unavailable):
    code = "out_of_memory"


class NotReady(Unavailable):
    code = "model_loading"


class Restarting(Unavailable):
    code = "engine_restarting"


class ModelChanged(Unavailable):
    code = "model_changed"


class TooManyConnections(Unavailable):
    code = "too_many_connections"


class CompilerLost(Unavailable):
    code = "compiler_lost"


class Draining(Unavailable):
    code = "shutting_down"


class DeadlineExceeded(RequestError):
    code = "deadline_exceeded"


class GenerationFailed(RequestError):
    code = "generation_failed"


class EngineLost(GenerationFailed):
    code = "engine_lost"


class ClientLeft(RequestError):
    code = "cancelled"


def as_request_error(error: BaseException) -> RequestError:
    """Returns the error that a client gets. An unexpected one is logged."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, RequestError):
        return error
    import structlog  # here, as the grammar workers need this module and must start quickly

    # Its message could quote the request, so only its type and its place are logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    kind = type(error).__name__
    structlog.get_logger().error(f"a request failed with {kind}\nTraceback:\n{frames}")
    return GenerationFailed("the server failed unexpectedly; its log has the cause")
