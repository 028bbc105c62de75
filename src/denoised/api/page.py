"""The playground's static files. They hold no server data, so they need no API key."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import Response

_FOLDER = Path(__file__).parents[1] / "page"
# Not `mimetypes`, which on Windows can report a script as plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def add_page(app: FastAPI) -> set[str]:
    """Adds the playground's routes, and returns their paths."""
    files = {
        "/" if file.name == "index.html" else f"/page/{file.name}": file
        for file in _FOLDER.iterdir()
        if file.suffix in _TYPES
    }
    for path, file in files.items():
        app.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)(_serving(file))
    return set(files)


def _serving(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def serve() -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[file.suffix])

    return serve
