"""A request after validation. Every dialect of the API becomes one of these."""

from dataclasses import dataclass
from typing import Any

from denoised.chat.parser import ParseOptions
from denoised.decoding.task import Penalties
from denoised.grammar.constraints import Constraints
from denoised.settings.decoding import DecodingOptions


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]  # each has a name, a description and parameters
    variables: dict[str, Any]  # for the template


Prompt = Chat | str | list[int]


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
    choices: int  # for each prompt
    penalties: Penalties
    top_logprobs: int | None
    echo: bool
    parsing: ParseOptions
    stream: bool
    chunk_chars: int
    constraints: Constraints | None = None
    suffix: str = ""
    diffusing: bool = False
