"""A dialect of the API: a parser of bodies, a writer of events, and a shape for errors."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from denoised.api.dialects.fields import RequestBody
from denoised.api.errors import error_body
from denoised.api.http.replies import Mapped, json_pieces
from denoised.chat.pieces import Text, Thought
from denoised.errors import RequestError
from denoised.serving.events import Event, Logprob, Part, Scored
from denoised.serving.request import Request

Json = dict[str, Any]

# ASCII only: some clients split lines at U+2028 and its like.
_ASCII = json.JSONEncoder(allow_nan=False, separators=(",", ":"))
_OF_PROMPT = Scored(of_prompt=True)


@dataclass(frozen=True)
class Frame:
    """One server-sent event. It is written out before its writer is asked for the next."""

    data: Json | str
    event: str = ""

    def pieces(self) -> Iterator[str]:
        yield f"event: {self.event}\ndata: " if self.event else "data: "
        yield from [self.data] if isinstance(self.data, str) else json_pieces(self.data, _ASCII)
        yield "\n\n"


class WholeWriter(ABC):
    @abstractmethod
    def whole(self, events: list[Event]) -> Json: ...


class Writer(WholeWriter):
    """It can also write a reply as a stream."""

    keeps_parts: ClassVar[bool] = False  # after it has streamed them, to repeat them at the end

    @abstractmethod
    def opening(self) -> Iterator[Frame]: ...

    @abstractmethod
    def frames(self, event: Event) -> Iterator[Frame]: ...

    @abstractmethod
    def keep_alive(self) -> Frame:
        """Returns an empty event: LangChain gives up on a stream that has only SSE comments."""

    @abstractmethod
    def failure(self, error: RequestError) -> Iterator[Frame]: ...


@dataclass(frozen=True, kw_only=True)
class Dialect:
    body: type[RequestBody]
    writer: Callable[[Any, Request, str], WholeWriter]  # from the body, request and model name
    reply: Json  # the schema of a whole reply
    error_body: Callable[[RequestError], Json] = error_body


def text_in(parts: list[Part], kind: type[Text | Thought]) -> str:
    return "".join(part.content.text for part in parts if isinstance(part.content, kind))


def spelled(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


def logprobs_in(parts: list[Part]) -> list[Logprob]:
    """Returns those of the reply."""
    return [each for part in parts if part.content != _OF_PROMPT for each in part.logprobs]


def prompt_logprobs(parts: list[Part], count: int) -> Mapped:
    """For each token of the prompt, itself and the likeliest tokens by id, as vLLM has them."""

    def entry(each: Logprob) -> Json | None:
        own, *top = each.pairs[: count + 1]
        ranked = [(each.rank, own), *enumerate(top, 1)]
        return (
            {
                str(token): {
                    "logprob": logprob,
                    "rank": rank,
                    "decoded_token": spelled(each.piece(token)),
                }
                for rank, (token, logprob) in ranked
            }
            if each.is_scored
            else None
        )

    return Mapped(entry, [e for part in parts if part.content == _OF_PROMPT for e in part.logprobs])


def logprob_entries(logprobs: Collection[Logprob]) -> Mapped:
    def entry(token: bytes, logprob: float) -> Json:
        return {"token": spelled(token), "logprob": logprob, "bytes": list(token)}

    def with_top(each: Logprob) -> Json:
        top = [entry(*other) for other in each.top]
        return entry(each.token, each.logprob) | {"top_logprobs": top}

    return Mapped(with_top, logprobs)
