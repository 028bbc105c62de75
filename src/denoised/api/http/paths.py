"""Serves every route with a closing slash too, and under the prefix that a proxy leaves on."""

from collections.abc import Sequence

from starlette.responses import RedirectResponse
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send


class Paths:
    def __init__(self, app: ASGIApp, prefix: str, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._prefix = prefix.rstrip("/")
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        asked = scope["path"]
        if not scope.get("raw_path", b"").lower().endswith(b"%2f"):
            scope["path"] = asked.rstrip("/") or "/"
        path = scope["path"]
        # A prefix such as /v1 is also the start of routes, which must stay what they are.
        if self._prefix and f"{path}/".startswith(f"{self._prefix}/") and not self._is_route(scope):
            if asked == self._prefix:  # the playground's links are relative
                return await RedirectResponse(f"{asked}/")(scope, receive, send)
            scope["path"] = path.removeprefix(self._prefix) or "/"
        return await self._app(scope, receive, send)

    def _is_route(self, scope: Scope) -> bool:
        return any(route.matches(scope)[0] != Match.NONE for route in self._routes)
