"""What the middleware and the routes know about one HTTP request. It lives in the ASGI scope."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Receive, Scope, Send

from denoised.api.errors import OPENAI_ERRORS, ErrorShape
from denoised.telemetry.trace import Key, Trace

_SCOPE_KEY = "denoised"


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How the middleware treats a route. The defaults are those of an unknown path."""

    errors: ErrorShape = OPENAI_ERRORS
    needs_key: bool = True
    checks_origin: bool = True
    is_audited: bool = False  # a refusal gets an audit record
    is_quiet: bool = False  # only a refusal gets a line on the console


@dataclass(kw_only=True)
class HttpState:
    policy: Policy = field(default_factory=Policy)
    request_id: str = ""
    key: Key | None = None
    trace: Trace | None = None  # of a request that has reached a generating route
    error_message: str = ""  # of the error that was sent as the reply
    # Its callbacks run after the reply's last byte, or when the client has left.
    until_sent: ExitStack = field(default_factory=ExitStack)


def state_of(scope: Scope) -> HttpState:
    """Returns the request's state, which the first caller creates."""
    if _SCOPE_KEY not in scope:
        scope[_SCOPE_KEY] = HttpState()
    state: HttpState = scope[_SCOPE_KEY]
    return state


class UntilSent:
    """Middleware that runs the callbacks of `HttpState.until_sent`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with state_of(scope).until_sent:
            await self._app(scope, receive, send)
