"""How the frames of a stream are put on the wire."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from denoised.api.http.replies import json_pieces
from denoised.api.schemas import Json

# ASCII only: some clients split lines at U+2028 and its like.
_ASCII = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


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

    def pieces(self, frame: Frame) -> Iterator[str]:
        yield self.start(frame)
        if isinstance(frame.data, str):
            yield frame.data
        else:
            yield from json_pieces(frame.data, _ASCII)
        yield self.end


def _sse_start(frame: Frame) -> str:
    return f"event: {frame.event}\ndata: " if frame.event else "data: "


def _sse_ping() -> str:
    return f": ping - {datetime.now(UTC)}\n\n"


SSE = Framing(media_type="text/event-stream", start=_sse_start, end="\n\n", ping=_sse_ping)
