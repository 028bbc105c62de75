"""A writer turns a request's events into a reply. These are its interface and shared parts."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar

from denoised.api.framing import Frame
from denoised.api.schemas import Json
from denoised.chat.pieces import Text, Thought
from denoised.errors import RequestError
from denoised.serving.events import Event, Part


class WholeWriter(ABC):
    @abstractmethod
    def whole(self, events: list[Event]) -> Json: ...


class Writer(WholeWriter):
    """A writer that can also stream its reply."""

    # Whether it keeps the parts that it has streamed, to repeat them at the end.
    keeps_parts: ClassVar[bool] = False

    def opening(self) -> Iterator[Frame]:
        """Returns the frames that come before those of any event."""
        return iter(())

    @abstractmethod
    def frames(self, event: Event) -> Iterator[Frame]: ...

    @abstractmethod
    def keep_alive(self) -> Frame:
        """Returns an empty frame: LangChain gives up on a stream that has only SSE comments."""

    @abstractmethod
    def failure(self, error: RequestError) -> Iterator[Frame]: ...


def text_in(events: Iterable[Event], kind: type[Text | Thought]) -> str:
    """Joins the text of the answer, or of the thinking, in these events."""
    contents = (event.content for event in events if isinstance(event, Part))
    return "".join(content.text for content in contents if isinstance(content, kind))


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def new_call_id() -> str:
    """Returns an id of the same length as OpenAI's."""
    return f"call_{uuid.uuid4().hex[:24]}"
