"""What a running request tells the API. Every dialect reads this one stream."""

import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from denoised.chat.calls import ToolCall
from denoised.chat.parser import Piece

_PAIR = struct.Struct("=id")  # a token, and its log-probability
_PART_BYTES, _LOGPROB_BYTES = 176, 104  # of the objects around the text and the pairs


@dataclass(frozen=True)
class Admitted:
    pass


@dataclass(frozen=True)
class PromptRead:
    """A choice has its context. It comes before that choice's first part, other than an echo."""

    tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Finish:
    reason: str
    stop: str | None = None  # the stop text that ended the answer


class Logprob:
    """A token's log-probability and its alternatives, packed: as objects they take 3 KiB."""

    __slots__ = ("_pairs", "_piece")

    def __init__(self, pairs: list[tuple[int, float]], piece: Callable[[int], bytes]) -> None:
        """The token's own pair comes first."""
        self._pairs = b"".join(_PAIR.pack(*pair) for pair in pairs)
        self._piece = piece

    @property
    def token(self) -> bytes:
        return self._piece(_PAIR.unpack_from(self._pairs)[0])

    @property
    def logprob(self) -> float:
        return float(_PAIR.unpack_from(self._pairs)[1])

    @property
    def top(self) -> list[tuple[bytes, float]]:
        others = _PAIR.iter_unpack(self._pairs[_PAIR.size :])
        return [(self._piece(token), logprob) for token, logprob in others]

    @property
    def memory(self) -> int:
        return _LOGPROB_BYTES + len(self._pairs)


@dataclass(frozen=True, slots=True)
class Part:
    choice: int
    content: Piece | Finish
    logprobs: tuple[Logprob, ...] = ()

    @property
    def memory(self) -> int:
        if isinstance(content := self.content, Finish):
            return 0
        text = content.arguments if isinstance(content, ToolCall) else content.text
        return _PART_BYTES + sys.getsizeof(text) + sum(each.memory for each in self.logprobs)

    def chunks(self, characters: int) -> Iterator["Part"]:
        """Cuts its text. One with logprobs was cut when it was made."""
        if isinstance(content := self.content, ToolCall | Finish) or self.logprobs:
            yield self
            return
        for start in range(0, len(content.text), characters):
            yield Part(self.choice, type(content)(content.text[start : start + characters]))


@dataclass
class Span:
    text: str
    settled: bool
    confidence: float


@dataclass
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


@dataclass(frozen=True)
class Usage:
    """The last event."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    steps: int
    prefill_seconds: float
    denoising_seconds: float


Event = Admitted | PromptRead | Part | PreviewUpdate | Usage
