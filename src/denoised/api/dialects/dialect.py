"""A dialect of the API: a parser of bodies, a writer of events, and a shape for errors."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from denoised.api.dialects.fields import GenerationBody
from denoised.api.errors import error_body
from denoised.chat.parser import Text, Thought
from denoised.errors import RequestError
from denoised.serving.events import Event, Part
from denoised.serving.request import Request

Json = dict[str, Any]
Frame = dict[str, str]  # the fields of one server-sent event


class Writer(ABC):
    @abstractmethod
    def whole(self, events: list[Event]) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[Frame]: ...

    @abstractmethod
    def frames(self, event: Event) -> Iterator[Frame]: ...

    @abstractmethod
    def keep_alive(self) -> Frame:
        """Returns an empty event: LangChain gives up on a stream that has only SSE comments."""

    @abstractmethod
    def failure(self, error: RequestError) -> Iterator[Frame]: ...


@dataclass(frozen=True)
class Dialect:
    body: type[GenerationBody]
    writer: Callable[[Any, Request, str], Writer]  # from the body, request and model name
    reply: Json  # the schema of a whole reply
    error_body: Callable[[RequestError], Json] = error_body


def frame(payload: Json, **fields: str) -> Frame:
    # ASCII only: some clients split lines at U+2028 and its like.
    return {**fields, "data": json.dumps(payload, separators=(",", ":"))}


def text_in(parts: list[Part], kind: type[Text | Thought]) -> str:
    return "".join(part.content.text for part in parts if isinstance(part.content, kind))


def spelled(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


def logprob_entries(parts: list[Part]) -> list[Json]:
    def entry(token: bytes, logprob: float) -> Json:
        return {"token": spelled(token), "logprob": logprob, "bytes": list(token)}

    return [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top]}
        for part in parts
        for each in part.logprobs
    ]
