"""How the frames of a stream are put on the wire."""

import json
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from sse_starlette import EventSourceResponse
from sse_starlette.sse import AppStatus
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from denoised.api.http.departure import while_connected
from denoised.api.http.replies import json_pieces
from denoised.api.schemas import Json
from denoised.errors import ClientLeft

# ASCII only: some clients split lines at U+2028 and its like.
_ASCII = json.JSONEncoder(allow_nan=False, separators=(",", ":"))
# These ask proxies to pass each frame on at once.
_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class _PlainStream(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Under some servers, Starlette would notice a departure only at the next write.
        with suppress(ClientLeft):
            await while_connected(Request(scope, receive), self.stream_response(send))


@dataclass(frozen=True)
class Frame:
    """One message of a stream. It is written out before its writer is asked for the next."""

    data: Json | str
    event: str = ""  # its name, in a framing that has names


@dataclass(frozen=True, kw_only=True)
class Framing:
    media_type: str
    # The text before a frame's data, and the text after it.
    start: Callable[[Frame], str] = lambda frame: ""
    end: str
    # Makes a comment that keeps the connection open. Without one, the writer's keep-alive does.
    ping: Callable[[], str] | None = None

    def respond(self, body: AsyncIterator[bytes]) -> Response:
        return _PlainStream(body, headers=_HEADERS, media_type=self.media_type)

    def pieces(self, frame: Frame) -> Iterator[str]:
        yield self.start(frame)
        if isinstance(frame.data, str):
            yield frame.data
        else:
            yield from json_pieces(frame.data, _ASCII)
        yield self.end


AppStatus.enable_automatic_graceful_drain = False  # or a shutdown would cut streams short


class _ServerSentEvents(Framing):
    def respond(self, body: AsyncIterator[bytes]) -> Response:
        # The library's pings could land between two pieces of a frame, so we send our own.
        return EventSourceResponse(body, ping=math.inf, sep="\n")


def _sse_start(frame: Frame) -> str:
    return f"event: {frame.event}\ndata: " if frame.event else "data: "


def _sse_ping() -> str:
    return f": ping - {datetime.now(UTC)}\n\n"


SSE = _ServerSentEvents(
    media_type="text/event-stream", start=_sse_start, end="\n\n", ping=_sse_ping
)
