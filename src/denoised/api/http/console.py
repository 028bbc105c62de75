"""One readable line for each request, where a person watches the server on a terminal."""

import time
from urllib.parse import quote

import structlog
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from denoised.api.http.state import HttpState, state_of
from denoised.telemetry.trace import Trace

log = structlog.get_logger()

_LONGEST_PATH = 80
_NOTICEABLE_SECONDS = 0.05


class Console:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = time.monotonic()
        status = 500  # unless a reply starts

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, watch)
        finally:
            state = state_of(scope)
            is_refused = 400 <= status < 500
            if is_refused or not state.policy.is_quiet:
                # Quoted, so that a path cannot hold a terminal's control codes.
                path = quote(scope["path"][:_LONGEST_PATH])
                seconds = time.monotonic() - began
                log.info(f"{scope['method']} {path} {status} in {seconds:.2f} s{_outcome(state)}")


def _outcome(state: HttpState) -> str:
    trace = state.trace
    if state.error_message:
        return f": {state.error_message}"
    if not trace:
        return ""
    if trace.error:
        return f": {trace.error}"
    if not trace.closed_at:
        return ": the client left"
    return ": " + ", ".join(_facts(trace))


def _facts(trace: Trace) -> list[str]:
    prompt = f"tokens {trace.prompt_tokens} in"
    if trace.cached_tokens:
        prompt += f" ({trace.cached_tokens} cached)"
    facts = [
        prompt,
        f"{trace.output_tokens} out",
        f"{trace.output_tokens / trace.generation_seconds:.1f} a second",
        f"steps {trace.stats.steps}",
    ]
    if trace.queue_seconds > _NOTICEABLE_SECONDS:
        facts.append(f"queued {trace.queue_seconds:.2f} s")
    facts.append(f"finish {trace.choices[0].finish_reason}")
    return facts
