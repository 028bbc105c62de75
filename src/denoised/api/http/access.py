"""Who may ask. Every path is closed, unless its route declares that it needs no key."""

from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from denoised.api.http.keys import Keys
from denoised.api.http.refusals import refusal
from denoised.api.http.state import state_of
from denoised.errors import Forbidden, RequestError, Unauthorized
from denoised.settings import Settings
from denoised.settings.server import is_loopback
from denoised.telemetry.recorder import Recorder
from denoised.telemetry.trace import Key

# The playground sends this. Another site's page cannot, as its browser's preflight would fail.
_PLAYGROUND_HEADER = "x-denoised-playground"


class Access:
    def __init__(self, app: ASGIApp, settings: Settings, keys: Keys, recorder: Recorder) -> None:
        self._app = app
        self._settings = settings
        self._keys = keys
        self._recorder = recorder
        # A page of an allowed origin may use the server anyway, so its name is no risk as a Host.
        of_origins = (_host_of(origin) for origin in settings.cors_origin)
        self._hosts = {*map(str.lower, settings.allowed_host), *filter(None, of_origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        state = state_of(scope)
        headers = Headers(scope=scope)
        try:
            if self._settings.on_loopback:
                self._check_host(headers)
            if state.policy.checks_origin:
                self._check_origin(headers)
            if self._keys.required and state.policy.needs_key:
                state.key = self._identify(headers)
        except RequestError as error:
            response = refusal(scope, error, self._recorder)
            return await response(scope, receive, send)
        return await self._app(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        """Prevents DNS rebinding, by which another site's page would become one of our origin."""
        name = _host_of(f"//{headers.get('host', 'localhost')}")
        if not is_loopback(name) and name not in self._hosts:
            raise Forbidden("this server does not answer to that Host; see --allowed-host")

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin")
        allowed = self._settings.cors_origin
        if origin is None or origin in allowed or "*" in allowed or _is_own(origin, headers):
            return
        raise Forbidden("this server does not answer to pages of that Origin; see --cors-origin")

    def _identify(self, headers: Headers) -> Key:
        """Tries both headers, as a client may use one of them for a proxy's token."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        for offered in (bearer, headers.get("x-api-key", "")):
            if key := self._keys.find(offered.strip().encode("latin-1")):
                return key
        raise Unauthorized("a valid API key is needed, as 'Authorization: Bearer KEY'")


def _host_of(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_own(origin: str, headers: Headers) -> bool:
    """Whether the page came from this server. A proxy may have rewritten the Host header."""
    if headers.get("sec-fetch-site") == "same-origin" or _PLAYGROUND_HEADER in headers:
        return True
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    own = {f"{scheme}://{host.strip()}".lower() for scheme in ("http", "https") for host in hosts}
    return origin.lower() in own
