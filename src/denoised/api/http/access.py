"""Who may ask. Every path is closed unless it is named here."""

from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from denoised.api.errors import error_response
from denoised.api.http.keys import Keys
from denoised.errors import Forbidden, RequestError, Unauthorized
from denoised.serving.trace import Key
from denoised.settings import Settings
from denoised.settings.server import is_loopback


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
        self._refused = refused
        self._open = {"/health", "/livez", *page, *["/metrics"] * settings.public_metrics}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            headers = Headers(scope=scope)
            if self._settings.on_loopback:
                self._check_browser(headers)
            # The path comes from the scope, never from a URL that the Host header helps to build.
            if self._keys.required and scope["path"] not in self._open:
                scope["api_key"] = self._identify(headers)
        except RequestError as error:
            self._refused(scope, error)
            return await error_response(scope, error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _check_browser(self, headers: Headers) -> None:
        """A web page can reach loopback: by a name of its own that it points here, or by a form."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        name = ""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
        if not is_loopback(name) and name not in map(str.lower, self._settings.allowed_host):
            raise Forbidden("this server does not answer to that Host; see --allowed-host")
        allowed = {f"http://{host}", f"https://{host}", *self._settings.cors_origin}
        if origin is not None and origin not in allowed and "*" not in allowed:
            raise Forbidden(
                "this server does not answer to pages of that Origin; see --cors-origin"
            )

    def _identify(self, headers: Headers) -> Key:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = bearer if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        if key := self._keys.find(offered.strip().encode("latin-1")):
            return key
        raise Unauthorized("a valid API key is needed, as 'Authorization: Bearer KEY'")
