"""A request after validation. Every dialect of the API becomes one of these."""

from dataclasses import dataclass
from typing import Any

from denoised.settings.decoding import DecodingOptions


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]


Prompt = Chat | str


@dataclass(frozen=True)
class Allocation:
    """Sizes from the request, else from the server's flags. 0 is unset."""

    context: int = 0  # only where the request itself names one
    n_ctx: int = 0
    processing_tokens: int = 0
    n_batch: int = 0
    n_ubatch: int = 0
    headroom: int = 0


@dataclass(frozen=True)
class Request:
    prompts: list[Prompt]
    options: DecodingOptions
    allocation: Allocation
    max_tokens: int | None
    stops: tuple[str, ...]
    stream: bool
    chunk_chars: int
