"""The playground's routes. Its static files hold no server data, so they need no API key."""

from pathlib import Path

from starlette.responses import Response

from denoised.api.dialects.dialect import Dialect, PlainRoute, TokenisingRoute
from denoised.api.markdown import MarkdownBody
from denoised.api.schemas import object_schema
from denoised.serving.service import Service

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
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link in a reply would be looked up unasked
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def playground() -> Dialect:
    files = [_route(file) for file in _FOLDER.iterdir() if file.suffix in _TYPES]
    markdown = TokenisingRoute(
        paths=["/playground/markdown"],
        summary="A reply's Markdown as a tree. Only the playground may rely on it",
        reply=object_schema(nodes="array"),
        body=MarkdownBody,
    )
    return Dialect(routes=[*files, markdown])


def _route(file: Path) -> PlainRoute:
    content = file.read_bytes()
    media_type = _TYPES[file.suffix]

    def answer(service: Service) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return PlainRoute(
        paths=["/" if file.name == "index.html" else f"/page/{file.name}"],
        summary="A file of the playground",
        reply={"type": "string"},
        media_type=media_type,
        answer=answer,
        methods=["GET", "HEAD"],
        needs_key=False,
        checks_origin=False,  # a browser fetches these itself, without the playground's header
        is_quiet=True,
        is_listed=False,
    )
