"""One readable line for each request, where a person watches the server on a terminal."""

import time
from urllib.parse import quote

import structlog
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from denoised.telemetry.trace import Trace

log = structlog.get_logger()

_LONGEST_PATH = 80
_NOTICEABLE_SECONDS = 0.05


class Console:
    def __init__(self, app: ASGIApp, quiet: set[str]) -> None:
        """Programs poll the `quiet` paths, so only a refusal of one gets a line."""
        self._app, self._quiet = app, quiet

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = time.monotonic(), 500

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, watch)
        finally:
            if scope["path"] not in self._quiet or 400 <= status < 500:
                # Quoted, so that a path cannot hold a terminal's control codes.
                asked = f"{scope['method']} {quote(scope['path'][:_LONGEST_PATH])}"
                log.info(f"{asked} {status} in {time.monotonic() - began:.2f} s{_outcome(scope)}")


def _outcome(scope: Scope) -> str:
    trace: Trace | None = scope.get("trace")
    if error := scope.get("error") or (trace and trace.error):
        return f": {error}"
    if not trace:
        return ""
    if not trace.closed_at:
        return ": the client left"
    facts = [
        f"tokens {trace.prompt_tokens} in"
        + f" ({trace.cached_tokens} cached)" * bool(trace.cached_tokens),
        f"{trace.output_tokens} out",
        f"{trace.output_tokens / trace.generation_seconds:.1f} a second",
        f"steps {trace.stats.steps}",
        *[f"queued {trace.queue_seconds:.2f} s"] * (trace.queue_seconds > _NOTICEABLE_SECONDS),
        f"finish {trace.choices[0].finish_reason}",
    ]
    return ": " + ", ".join(facts)
