"""Who may ask. Every path is closed unless it is named here."""

import hashlib
import hmac
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from denoised.api.errors import error_response
from denoised.errors import Forbidden, RequestError, StartupError, Unauthorized
from denoised.settings import Settings
from denoised.settings.server import is_loopback
from denoised.settings.text_files import read_text
from denoised.telemetry.trace import Key


class Keys:
    def __init__(self, settings: Settings) -> None:
        entries = [(key, "") for key in settings.api_key]
        if path := settings.api_key_file:
            lines = [line.strip() for line in read_text(path, "--api-key-file").splitlines()]
            found = [line.split(None, 1) for line in lines if line and not line.startswith("#")]
            if not found:
                raise StartupError(f"--api-key-file {path} holds no key; write one on each line")
            entries += [(key, "".join(label)[:64]) for key, *label in found]
        if "api_key" in settings.model_fields_set and not settings.api_key:
            raise StartupError("--api-key is empty; give a key, or leave the option out")
        digests = [(_digest(key.encode()), label) for key, label in entries]
        self._keys = [Key(label or f"sha256:{each[:8]}", each) for each, label in digests]

    @property
    def required(self) -> bool:
        return bool(self._keys)

    def find(self, offered: bytes) -> Key | None:
        """Returns the matching key, if any. The comparison takes constant time."""
        digest = _digest(offered)
        matches = [key for key in self._keys if hmac.compare_digest(key.digest, digest)]
        return matches[-1] if matches else None


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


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
                self._check_browser(headers)
            # The path comes from the scope, never from a URL that the Host header helps to build.
            if self._keys.required and scope["path"] not in self._open:
                scope["api_key"] = self._identify(headers)
        except RequestError as error:
            self._refused(scope, error)
            return await error_response(scope, error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _check_browser(self, headers: Headers) -> None:
        """Keeps other sites' pages off a loopback server: DNS rebinding, and cross-site posts."""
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
