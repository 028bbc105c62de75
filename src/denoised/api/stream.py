"""A running request as a stream, in its dialect's framing."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from itertools import chain

from starlette.responses import Response

from denoised.api.dialects.writer import Writer
from denoised.api.framing import Frame, Framing
from denoised.api.http.replies import paced
from denoised.errors import RequestError, as_request_error
from denoised.serving.backlog import Unsent
from denoised.serving.events import Admitted, Event, Part, PromptRead, Usage
from denoised.serving.resolved import Resolved
from denoised.serving.run import Run

_PINGS_PER_KEEP_ALIVE = 3


class Stream:
    def __init__(
        self,
        *,
        run: Run,
        request: Resolved,
        writer: Writer,
        framing: Framing,
        unsent: Unsent,
        ping_seconds: float,
    ) -> None:
        self._run = run
        self._request = request
        self._writer = writer
        self._framing = framing
        self._unsent = unsent
        self._ping_seconds = ping_seconds

    def response(self) -> Response:
        return self._framing.respond(self._pieces())

    async def _pieces(self) -> AsyncIterator[bytes]:
        end = self._framing.end.encode()
        is_inside_frame = False
        try:
            async for piece in self._frames_and_pings():
                is_inside_frame = not piece.endswith(end)
                yield piece
        except Exception as error:
            failure = as_request_error(error)
            self._run.written(failure)
            if is_inside_frame:
                yield end
            for frame in self._writer.failure(failure):
                yield "".join(self._framing.pieces(frame)).encode()
        else:
            self._run.written()

    async def _frames_and_pings(self) -> AsyncIterator[bytes]:
        ping = self._framing.ping
        next_ping = time.monotonic() + self._ping_seconds
        async for frame in self._frames():
            if frame:
                async for piece in paced(self._framing.pieces(frame)):
                    yield piece
                await asyncio.sleep(0)  # neither sending nor a waiting event lets others run
            if ping and (frame is None or time.monotonic() >= next_ping):
                next_ping = time.monotonic() + self._ping_seconds
                yield ping().encode()

    async def _frames(self) -> AsyncIterator[Frame | None]:
        """Yields the writer's frames, and None after each silence of the ping's interval."""
        # Load tools time the first chunk, so what comes before the first text waits for it.
        held_back = self._writer.opening()
        silences = 0
        has_ended = False
        while not has_ended:
            try:
                async with asyncio.timeout(self._ping_seconds):
                    event = await self._run.next_event()
            except TimeoutError:
                yield None
                silences += 1
                if self._framing.ping and silences % _PINGS_PER_KEEP_ALIVE != 0:
                    continue
                frames = self._keep_alive()
            except RequestError as error:
                frames = self._writer.failure(error)
                has_ended = True
            else:
                silences = 0
                frames = self._frames_of(event)
                has_ended = isinstance(event, Usage)
                if isinstance(event, Admitted | PromptRead):
                    held_back = chain(held_back, frames)
                    continue
            for frame in chain(held_back, frames):
                yield frame

    def _keep_alive(self) -> Iterator[Frame]:
        # Some writers number their frames, so this one is made only after those held back.
        yield self._writer.keep_alive()

    def _frames_of(self, event: Event) -> Iterator[Frame]:
        if not isinstance(event, Part) or self._request.format.diffusing:
            yield from self._writer.frames(event)
            return
        for chunk in event.chunks(self._request.chunk_chars):
            yield from self._writer.frames(chunk)
        if not self._writer.keeps_parts:
            self._unsent.remove(event)
