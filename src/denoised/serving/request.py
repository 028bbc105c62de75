"""A request after validation. Every dialect of the API becomes one of these."""

from dataclasses import dataclass
from typing import Any

from denoised.settings.decoding import DecodingOptions


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]


Prompt = Chat | str


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    options: DecodingOptions
    max_tokens: int | None = None
    stops: tuple[str, ...] = ()
    stream: bool = False
