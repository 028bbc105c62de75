"""A request as its client gave it. Every dialect of the API turns a body into one of three types.

None always means that the client left the choice to the server. `serving/resolver.py` makes it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

from denoised.chat.decisions import Decision
from denoised.chat.images import GivenImage
from denoised.chat.parser import ParseOptions
from denoised.chat.prompts import Chat
from denoised.grammar.constraints import Constraints
from denoised.predecessor.sizes import Sizes
from denoised.settings.decoding import DecodingOptions

PromptSource = Chat | str | list[int] | tuple[int | str, ...]  # the last mixes ids and texts


@dataclass(frozen=True, kw_only=True)
class Prompts:
    sources: list[PromptSource]
    choices: int = 1  # for each source
    is_text: bool = False  # markers in the sources and in a suffix are plain text
    adds_bos: bool = True  # to a text, if the model takes one
    images: Sequence[GivenImage] = ()  # that the marks in the sources stand for
    files: Sequence[str] = ()  # go before the only source; the first are dropped to make it fit

    @property
    def chat(self) -> Chat | None:
        """A chat is always a request's only source."""
        first = self.sources[0]
        return first if isinstance(first, Chat) else None

    @property
    def all_choices(self) -> int:
        return len(self.sources) * self.choices


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What the client is sent, besides the reply's text."""

    stream: bool = False
    diffusing: bool = False  # each chunk is the live canvas
    echo: bool = False
    progress: bool = False  # a stream reports the prefill as it goes
    timings: bool = False  # each chunk has the times so far
    token_ids: bool = False
    top_logprobs: int | None = None  # None sends no log-probabilities of the reply
    prompt_logprobs: int | None = None  # None sends no list of the prompt's

    @property
    def echoes_logprobs(self) -> bool:
        return self.echo and self.top_logprobs is not None

    @property
    def scores_prompt(self) -> bool:
        return self.echoes_logprobs or self.prompt_logprobs is not None


@dataclass(frozen=True, kw_only=True)
class Thinking:
    budget: int | None = None  # in tokens
    budget_message: str | None = None
    format: str | None = None  # a value of `--reasoning-format`
    is_hidden: bool = False


@dataclass(frozen=True, kw_only=True)
class _Request:
    options: DecodingOptions = field(default_factory=DecodingOptions)
    cache_salt: str = ""
    timeout: float | None = None  # seconds from its arrival


@dataclass(frozen=True, kw_only=True)
class _PromptRequest(_Request):
    prompts: Prompts
    format: ReplyFormat = field(default_factory=ReplyFormat)
    chunk_chars: int | None = None
    sizes: Sizes = field(default_factory=Sizes)


@dataclass(frozen=True, kw_only=True)
class Score(_PromptRequest):
    """Reads prompts and writes no reply. It scores them if its format asks, and caches them."""


@dataclass(frozen=True, kw_only=True)
class Generate(_PromptRequest):
    max_tokens: int | None = None
    parsing: ParseOptions = field(default_factory=ParseOptions)
    thinking: Thinking = field(default_factory=Thinking)
    constraints: Constraints | None = None
    suffix: str = ""  # makes it an infill
    prediction: str = ""  # what the client expects the reply to be
    raw: bool = False  # the reply's markers are text
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    text_bias: Mapping[str, float] = field(default_factory=dict)  # for each token of a text
    allowed_tokens: Sequence[int] = ()  # if there are any, the reply has no other
    bad_words: Sequence[str] = ()

    def without_reply(self) -> Score:
        return Score(**{shared.name: getattr(self, shared.name) for shared in fields(Score)})


@dataclass(frozen=True, kw_only=True)
class Decide(_Request):
    decision: Decision


Request = Generate | Score | Decide
