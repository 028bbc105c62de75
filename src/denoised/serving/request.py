"""A request after validation. Every dialect of the API becomes one of these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from denoised.admission.sizing import Allocation
from denoised.chat.decisions import Decision
from denoised.chat.parser import ParseOptions
from denoised.chat.prompts import Chat
from denoised.grammar.constraints import Constraints

Prompt = Chat | str | list[int]


@dataclass(frozen=True, kw_only=True)
class Request:
    """A size of 0 is unset, until `Preparer.with_defaults` has put the server's in its place."""

    prompts: list[Prompt]
    options: Mapping[str, Any]  # the decoding options that it sets
    allocation: Allocation
    max_tokens: int
    choices: int  # for each prompt
    logit_bias: dict[int, float]
    top_logprobs: int | None
    echo: bool
    parsing: ParseOptions
    stream: bool
    chunk_chars: int
    constraints: Constraints | None = None
    suffix: str = ""
    is_text: bool = False  # markers in the prompts and the suffix are plain text
    thinking_budget: int = -1  # in tokens; -1 is no limit
    thinking_budget_message: str | None = None
    reasoning_format: str | None = None
    hides_thoughts: bool = False
    raw: bool = False  # the reply's markers are text
    adds_bos: bool = True  # to a text, if the model takes one
    allowed_tokens: Sequence[int] = ()  # if there are any, the reply has no other
    bad_words: Sequence[str] = ()
    cache_salt: str = ""
    diffusing: bool = False
    timeout: float = 0  # seconds from its arrival; 0 is no limit
    large: bool = False  # its body is, and so is worked on alone
    preset: str | None = None  # the one that runs, once the request has its defaults
    prompt_only: bool = False  # it wants its prompt read, and no reply
    prompt_logprobs: int | None = None  # the alternatives for each of the prompt's tokens
    decision: Decision | None = None  # its one prompt is then the state

    @property
    def echoes_logprobs(self) -> bool:
        return self.echo and self.top_logprobs is not None

    @property
    def scores_prompt(self) -> bool:
        return self.echoes_logprobs or self.prompt_logprobs is not None
