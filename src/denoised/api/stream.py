"""A running request as server-sent events."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime
from itertools import chain

from sse_starlette import EventSourceResponse

from denoised.api.dialects.dialect import Frame, Writer
from denoised.api.http.replies import paced
from denoised.errors import RequestError, as_request_error
from denoised.serving.backlog import Unsent
from denoised.serving.events import Admitted, Event, Part, PromptRead, Usage
from denoised.serving.request import Request
from denoised.serving.run import Run

_PINGS_BEFORE_A_CHUNK = 3


class Stream(EventSourceResponse):
    def __init__(
        self, run: Run, request: Request, writer: Writer, unsent: Unsent, ping: float
    ) -> None:
        self._run, self._request, self._writer, self._unsent = run, request, writer, unsent
        # The library's pings could land between two pieces of a frame, so we send our own.
        super().__init__(self._pieces(ping), ping=math.inf, sep="\n")

    async def _pieces(self, ping: float) -> AsyncIterator[bytes]:
        try:
            async for piece in self._frames_and_pings(ping):
                yield piece
        except Exception as error:
            failure = as_request_error(error)
            self._run.written(failure)
            yield b"\n\n"  # a frame may have been left unfinished
            for frame in self._writer.failure(failure):
                yield "".join(frame.pieces()).encode()
        else:
            self._run.written()

    async def _frames_and_pings(self, ping: float) -> AsyncIterator[bytes]:
        next_ping = time.monotonic() + ping
        async for frame in self._frames(ping):
            if frame:
                async for piece in paced(frame.pieces()):
                    yield piece
                await asyncio.sleep(0)  # neither sending nor a waiting event lets others run
            if not frame or time.monotonic() >= next_ping:
                next_ping = time.monotonic() + ping
                yield f": ping - {datetime.now(UTC)}\n\n".encode()

    async def _frames(self, ping: float) -> AsyncIterator[Frame | None]:
        """Yields None after each `ping` seconds of silence."""
        writer, silences, ended = self._writer, 0, False
        # Load tools time the first chunk, so what comes before the first text waits for it.
        waiting = writer.opening()
        while not ended:
            try:
                async with asyncio.timeout(ping):
                    event = await self._run.next_event()
                frames, silences, ended = self._frames_of(event), 0, isinstance(event, Usage)
                if isinstance(event, Admitted | PromptRead):
                    waiting = chain(waiting, frames)
                    continue
            except TimeoutError:
                yield None
                if silences := (silences + 1) % _PINGS_BEFORE_A_CHUNK:
                    continue
                frames = self._keep_alive()
            except RequestError as error:
                frames, ended = writer.failure(error), True
            for frame in chain(waiting, frames):
                yield frame

    def _keep_alive(self) -> Iterator[Frame]:
        yield self._writer.keep_alive()  # made only when its turn comes, as frames are numbered

    def _frames_of(self, event: Event) -> Iterator[Frame]:
        writer, request = self._writer, self._request
        if not isinstance(event, Part) or request.diffusing:
            yield from writer.frames(event)
            return
        yield from chain.from_iterable(map(writer.frames, event.chunks(request.chunk_chars)))
        if not writer.keeps_parts:
            self._unsent.remove(event)
