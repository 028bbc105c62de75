"""What a running request tells the API. Every dialect reads this one stream."""

import math
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Piece
from denoised.decoding.reply import OptionScores, TokenLogprobs

_PAIR = struct.Struct("=id")  # a token, and its log-probability
# The sizes of the Python objects around a part's text, and around a logprob's pairs.
_PART_BYTES = 176
_LOGPROB_BYTES = 120
_TOKEN_BYTES = 8


@dataclass(frozen=True)
class Admitted:
    pass


@dataclass(frozen=True)
class PromptRead:
    """A choice has its context. This comes before that choice's first part, other than an echo."""

    tokens: int
    cached_tokens: int


@dataclass(frozen=True, kw_only=True)
class Status:
    """How far a choice has come. Only a stream that asks for progress or timings has these."""

    choice: int
    reports_progress: bool  # the client is to be told that more of the prompt is read
    prompt_tokens: int
    cached_tokens: int
    read_tokens: int
    completion_tokens: int
    prefill_seconds: float
    denoising_seconds: float


@dataclass(frozen=True)
class Finish:
    reason: str
    stop: str | None = None  # the stop text that ended the answer


@dataclass(frozen=True)
class Scored:
    """The content of a part that has no text, only log-probabilities."""

    of_prompt: bool


@dataclass(frozen=True)
class Answered:
    """A decision's next question has its answer."""

    scores: OptionScores


class Logprob:
    """A token's log-probability and its alternatives, packed: as objects they take 3 KiB."""

    __slots__ = ("_pairs", "is_text", "piece", "rank")

    def __init__(
        self,
        token: int,
        found: TokenLogprobs | None,
        piece: Callable[[int], bytes],
        *,
        is_text: bool = True,
    ) -> None:
        """`found` is None for a token that was not scored. `is_text` says that the text has it."""
        self.is_text = is_text
        pairs = [(token, found.logprob), *found.top] if found else [(token, math.nan)]
        self._pairs = b"".join(_PAIR.pack(*pair) for pair in pairs)
        self.piece = piece
        self.rank = found.rank if found else 0

    @property
    def is_scored(self) -> bool:
        return not math.isnan(self.logprob)

    @property
    def pairs(self) -> list[tuple[int, float]]:
        """The token's id and log-probability, and then those of the likeliest tokens."""
        return list(_PAIR.iter_unpack(self._pairs))

    @property
    def token(self) -> bytes:
        return self.piece(_PAIR.unpack_from(self._pairs)[0])

    @property
    def logprob(self) -> float:
        return float(_PAIR.unpack_from(self._pairs)[1])

    @property
    def top(self) -> list[tuple[bytes, float]]:
        return [(self.piece(token), logprob) for token, logprob in self.pairs[1:]]

    @property
    def memory(self) -> int:
        return _LOGPROB_BYTES + len(self._pairs)


@dataclass(frozen=True, slots=True)
class Part:
    choice: int
    content: Piece | Scored | Finish
    logprobs: tuple[Logprob, ...] = ()
    tokens: tuple[int, ...] = ()  # that were written since the last part, if the client asks

    @property
    def memory(self) -> int:
        content = self.content
        if isinstance(content, Finish):
            return 0
        text = content.arguments if isinstance(content, ToolCall) else getattr(content, "text", "")
        logprobs = sum(logprob.memory for logprob in self.logprobs)
        return _PART_BYTES + sys.getsizeof(text) + logprobs + _TOKEN_BYTES * len(self.tokens)

    def chunks(self, characters: int) -> Iterator["Part"]:
        """Cuts the part's text. A part with logprobs was cut when it was made."""
        content = self.content
        if isinstance(content, ToolCall | Scored | Finish) or self.logprobs:
            yield self
            return
        for start in range(0, len(content.text), characters):
            chunk = type(content)(content.text[start : start + characters])
            yield Part(self.choice, chunk, tokens=() if start else self.tokens)


@dataclass
class Span:
    text: str
    settled: bool
    confidence: float


@dataclass(kw_only=True)
class Snapshot:
    """The whole of a reply so far, with what is not settled yet."""

    answer: list[Span]
    thought: list[Span]
    step: int | None
    progress: float


@dataclass(frozen=True)
class PreviewUpdate:
    """Says that a choice's preview changed. At most one is queued, so there is no backlog."""

    choice: int
    draw: Callable[[], Snapshot | None]  # the latest, unless the choice has ended


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The last event."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    steps: int
    prefill_seconds: float
    denoising_seconds: float


Event = Admitted | PromptRead | Status | Answered | Part | PreviewUpdate | Usage
