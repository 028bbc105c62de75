"""Who may ask. Every path is closed unless it is named here."""

from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from denoised.api.errors import error_response
from denoised.api.http.keys import Keys
from denoised.errors import Forbidden, RequestError, Unauthorized
from denoised.settings import Settings
from denoised.settings.server import is_loopback
from denoised.telemetry.trace import Key

# The playground sends this. Another site's page cannot, as its browser would first ask our leave.
_PLAYGROUND_HEADER = "x-denoised-playground"


class Access:
    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        keys: Keys,
        page: set[str],
        refused: Callable[[Scope, RequestError], None],
    ) -> None:
        self._app = app
        self._settings = settings
        self._keys = keys
        self._page = page
        self._refused = refused
        self._open = {
            "/health",
            "/v1/health",
            "/livez",
            *page,
            *["/metrics"] * settings.public_metrics,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            headers = Headers(scope=scope)
            if self._settings.on_loopback:
                self._check_host(headers)
            if scope["path"] not in self._page:  # a browser cannot add a header to fetch those
                self._check_origin(headers)
            # The path comes from the scope, never from a URL that the Host header helps to build.
            if self._keys.required and scope["path"] not in self._open:
                scope["api_key"] = self._identify(headers)
        except RequestError as error:
            self._refused(scope, error)
            return await error_response(scope, error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        """Prevents DNS rebinding, by which another site's page would become one of our origin."""
        name = ""
        with suppress(ValueError):
            name = urlsplit(f"//{headers.get('host', 'localhost')}").hostname or ""
        if not is_loopback(name) and name not in map(str.lower, self._settings.allowed_host):
            raise Forbidden("this server does not answer to that Host; see --allowed-host")

    def _check_origin(self, headers: Headers) -> None:
        origin, named = headers.get("origin"), self._settings.cors_origin
        if origin is None or origin in named or "*" in named or _is_own(origin, headers):
            return
        raise Forbidden("this server does not answer to pages of that Origin; see --cors-origin")

    def _identify(self, headers: Headers) -> Key:
        """Clients send both headers when they have a token of their own, as for a proxy."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        for offered in (bearer, headers.get("x-api-key", "")):
            if key := self._keys.find(offered.strip().encode("latin-1")):
                return key
        raise Unauthorized("a valid API key is needed, as 'Authorization: Bearer KEY'")


def _is_own(origin: str, headers: Headers) -> bool:
    """Whether the page came from this server. A proxy may have rewritten the Host header."""
    if headers.get("sec-fetch-site") == "same-origin" or _PLAYGROUND_HEADER in headers:
        return True
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    own = {f"{scheme}://{host.strip()}".lower() for scheme in ("http", "https") for host in hosts}
    return origin.lower() in own
