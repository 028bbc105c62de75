"""How a dialect puts a stream of events on the wire."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from denoised.api.errors import error_body
from denoised.api.fields import GenerationBody
from denoised.chat.parser import Piece
from denoised.errors import RequestError
from denoised.serving.events import Event, Finish, Part, Usage

Json = dict[str, Any]
Frame = dict[str, str]  # the fields of one server-sent event


def frame(payload: Json, **fields: str) -> Frame:
    # ASCII only: some clients split lines at U+2028 and its like.
    return {**fields, "data": json.dumps(payload, separators=(",", ":"))}


class Writer(ABC):
    @abstractmethod
    def whole(self, events: list[Event]) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[Frame]: ...

    @abstractmethod
    def frames(self, event: Event) -> Iterator[Frame]: ...

    @abstractmethod
    def keep_alive(self) -> Frame:
        """An event that says nothing. LangChain gives up on a stream of comments alone."""

    @abstractmethod
    def failure(self, error: RequestError) -> Iterator[Frame]: ...


class ChoicesWriter(Writer):
    """What chat completions and text completions share."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str) -> None:
        self._options = body.stream_options
        self._id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._model = model
        self._last_finish: Json | None = None

    @abstractmethod
    def message(self, index: int, pieces: list[Piece]) -> Json:
        """A whole choice, but for its index and its finish reason."""

    @abstractmethod
    def delta(self, index: int, piece: Piece | None) -> Json: ...

    def whole(self, events: list[Event]) -> Json:
        pieces: dict[int, list[Piece]] = {}
        choices = []
        for part in (event for event in events if isinstance(event, Part)):
            own = pieces.setdefault(part.choice, [])
            if isinstance(part.content, Finish):
                choices.append(
                    _choice(part.choice, self.message(part.choice, own), part.content.reason)
                )
            else:
                own.append(part.content)
        choices.sort(key=lambda choice: choice["index"])
        usage = next(_usage(event) for event in events if isinstance(event, Usage))
        return self._envelope(self.whole_object, choices) | {"usage": usage}

    def opening(self) -> Iterator[Frame]:
        return iter(())

    def frames(self, event: Event) -> Iterator[Frame]:
        if isinstance(event, Usage):
            yield from self._closing(_usage(event))
        elif isinstance(event, Part):
            # A finish is held for one event, as the last one carries the usage.
            if self._last_finish:
                yield self.chunk([self._last_finish])
                self._last_finish = None
            index, content = event.choice, event.content
            if isinstance(content, Finish):
                self._last_finish = _choice(index, self.delta(index, None), content.reason)
            else:
                yield self.chunk([_choice(index, self.delta(index, content))])

    def keep_alive(self) -> Frame:
        return self.chunk([_choice(0, self.delta(0, None))])

    def failure(self, error: RequestError) -> Iterator[Frame]:
        yield frame(error_body(error))

    def chunk(self, choices: list[Json], usage: Json | None = None) -> Frame:
        has_usage = usage or (self._options and self._options.include_usage)
        return frame(
            self._envelope(self.chunk_object, choices) | ({"usage": usage} if has_usage else {})
        )

    def _closing(self, usage: Json) -> Iterator[Frame]:
        # Without stream_options the usage stands where llama-diffusion-http put it.
        last = [self._last_finish] if self._last_finish else []
        yield self.chunk(last, None if self._options else usage)
        if self._options and self._options.include_usage:
            yield self.chunk([], usage)
        yield {"data": "[DONE]"}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }


def _choice(index: int, content: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, "logprobs": None, **content, "finish_reason": finish_reason}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
