"""A dialect of the API: its routes, the framing of its streams, and the shape of its errors."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from starlette.responses import Response

from denoised.api.dialects.fields import RequestBody
from denoised.api.dialects.writer import WholeWriter
from denoised.api.errors import OPENAI_ERRORS, ErrorShape
from denoised.api.framing import SSE, Framing
from denoised.api.http.bodies import RequestModel
from denoised.api.schemas import Json
from denoised.serving.model import Model
from denoised.settings import Settings

# Makes a writer from the body, the resolved request and the model's name.
WriterFactory = Callable[[Any, Any, str], WholeWriter]


@dataclass(frozen=True)
class Answer:
    """The reply of a tokenising route."""

    reply: Json | list[Json]
    kept_bytes: int = 0  # the memory that it holds until it is sent


class TokenisingBody(RequestModel):
    """A body that is answered from the tokeniser and the template, without the engine."""

    param: ClassVar[str]  # the field that is blamed if the work takes too long

    @abstractmethod
    def answer(self, model: Model, settings: Settings) -> Answer: ...


@dataclass(frozen=True, kw_only=True)
class GeneratingRoute:
    """A POST route whose requests wait in the queue, and have audit records."""

    paths: Sequence[str]
    summary: str
    reply: Json  # the schema of a whole reply
    body: type[RequestBody]
    writer: WriterFactory


@dataclass(frozen=True, kw_only=True)
class TokenisingRoute:
    """A POST route whose body answers itself, in a worker thread."""

    paths: Sequence[str]
    summary: str
    reply: Json
    body: type[TokenisingBody]


@dataclass(frozen=True, kw_only=True)
class PlainRoute:
    """A route that reads no body, and answers at once."""

    paths: Sequence[str]
    summary: str
    reply: Json
    # Takes the `Service`, and the path's parameters by name. It runs on the event loop.
    answer: Callable[..., Json | Response]
    methods: Sequence[str] = ("GET",)
    media_type: str = "application/json"
    needs_key: bool = True
    checks_origin: bool = True
    is_quiet: bool = False  # the console shows only its refusals, as for a route that is polled
    is_listed: bool = True  # in /openapi.json


Route = GeneratingRoute | TokenisingRoute | PlainRoute


@dataclass(frozen=True, kw_only=True)
class Dialect:
    routes: Sequence[Route]
    framing: Framing = SSE
    errors: ErrorShape = OPENAI_ERRORS
    # An unknown path that starts with this gets its 404 in this dialect's shape.
    prefix: str | None = None
