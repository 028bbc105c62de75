"""Finds a request's route, also with a closing slash or under the prefix that a proxy leaves on."""

from starlette.responses import RedirectResponse
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from denoised.api.http.state import Policy, state_of


class Policies:
    """The policy of each route, in the router's order."""

    def __init__(self) -> None:
        self._routes: list[tuple[BaseRoute, Policy]] = []
        self._prefixes: dict[str, Policy] = {}

    def add_route(self, route: BaseRoute, policy: Policy) -> None:
        self._routes.append((route, policy))

    def add_prefix(self, prefix: str, policy: Policy) -> None:
        """Sets the policy of the unknown paths that start with `prefix`."""
        self._prefixes[prefix] = policy

    def of_route(self, scope: Scope) -> Policy | None:
        """Chooses as the router does, so that no request runs under another route's policy."""
        of_other_method = None
        for route, policy in self._routes:
            match, _ = route.matches(scope)
            if match is Match.FULL:
                return policy
            if match is Match.PARTIAL and of_other_method is None:
                of_other_method = policy
        return of_other_method

    def of_unknown_path(self, path: str) -> Policy:
        for prefix, policy in self._prefixes.items():
            if path.startswith(prefix):
                return policy
        return Policy()


class Paths:
    """Middleware that gives a request its route's own path, and that route's policy."""

    def __init__(self, app: ASGIApp, prefix: str, policies: Policies) -> None:
        self._app = app
        self._prefix = prefix.rstrip("/")
        self._policies = policies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        asked = scope["path"]
        ends_in_escaped_slash = scope.get("raw_path", b"").lower().endswith(b"%2f")
        if not ends_in_escaped_slash:
            scope["path"] = asked.rstrip("/") or "/"
        policy = self._policies.of_route(scope)
        # A prefix such as /v1 is also the start of routes, which must stay what they are.
        if policy is None and self._is_under_prefix(scope["path"]):
            if asked == self._prefix:  # the playground's links are relative
                return await RedirectResponse(f"{asked}/")(scope, receive, send)
            scope["path"] = scope["path"].removeprefix(self._prefix) or "/"
            policy = self._policies.of_route(scope)
        state_of(scope).policy = policy or self._policies.of_unknown_path(scope["path"])
        return await self._app(scope, receive, send)

    def _is_under_prefix(self, path: str) -> bool:
        return bool(self._prefix) and f"{path}/".startswith(f"{self._prefix}/")
