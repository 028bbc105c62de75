"""`diffusing`, as Mercury's API sends it: each frame is the whole text so far."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from denoised.api.dialects.choices import ChoicesWriter
from denoised.api.dialects.dialect import WriterFactory
from denoised.api.dialects.writer import Writer, text_in
from denoised.api.framing import Frame
from denoised.api.schemas import Json
from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Text, Thought
from denoised.errors import RequestError
from denoised.serving.events import (
    Event,
    Finish,
    Part,
    PreviewUpdate,
    Snapshot,
    Span,
    Status,
    Usage,
)
from denoised.serving.resolved import ResolvedPrompts


def with_previews(plain: Callable[[Any, ResolvedPrompts, str], ChoicesWriter]) -> WriterFactory:
    """Lets a route stream previews to a request that asks for `diffusing`."""

    def new_writer(body: Any, request: ResolvedPrompts, model: str) -> Writer:
        writer = plain(body, request, model)
        return LiveWriter(writer) if request.format.diffusing else writer

    return new_writer


class LiveWriter(Writer):
    """Sends previews in place of the plain writer's deltas."""

    keeps_parts = True

    def __init__(self, plain: ChoicesWriter) -> None:
        self._plain = plain
        self._parts: dict[int, list[Part]] = defaultdict(list)
        self._latest: Frame | None = None

    def whole(self, events: list[Event]) -> Json:
        return self._plain.whole(events)

    def opening(self) -> Iterator[Frame]:
        return self._plain.opening()

    def failure(self, error: RequestError) -> Iterator[Frame]:
        return self._plain.failure(error)

    def keep_alive(self) -> Frame:
        """Repeats the last frame, because an empty one would clear the client's canvas."""
        return self._latest or self._plain.keep_alive()

    def frames(self, event: Event) -> Iterator[Frame]:
        match event:
            case PreviewUpdate(choice, draw):
                if snapshot := draw():
                    self._latest = Frame(self._chunk(choice, snapshot, parts=[], reason=None))
                    yield self._latest
            case Part(content=ToolCall()) | Status() | Usage():
                yield from self._plain.frames(event)
            case Part(choice, Finish(reason)):
                self._latest = None
                parts = self._parts.pop(choice, [])
                last = self._chunk(choice, _final_snapshot(parts), parts, reason)
                yield from self._plain.finish(choice, last)
            case Part(choice):
                self._parts[choice].append(event)

    def _chunk(
        self, choice: int, snapshot: Snapshot, parts: list[Part], reason: str | None
    ) -> Json:
        answer = "".join(span.text for span in snapshot.answer)
        thought = "".join(span.text for span in snapshot.thought)
        content = self._plain.replacement(answer, thought, parts)
        meta = {
            "diffusion_content": True,
            "diffusion_progress": snapshot.progress,
            "step": snapshot.step,
            "spans": list(map(asdict, snapshot.answer)),
            "reasoning_spans": list(map(asdict, snapshot.thought)),
        }
        entry = {"index": choice, "logprobs": None, **content, "finish_reason": reason}
        return self._plain.envelope([entry]) | {"diffusion_meta": meta}


def _final_snapshot(parts: list[Part]) -> Snapshot:
    return Snapshot(
        answer=_settled(text_in(parts, Text)),
        thought=_settled(text_in(parts, Thought)),
        step=None,
        progress=1.0,
    )


def _settled(text: str) -> list[Span]:
    return [Span(text, settled=True, confidence=1.0)] if text else []
