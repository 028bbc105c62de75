"""What a running request tells the API. Every dialect reads this one stream."""

from collections.abc import Callable
from dataclasses import dataclass, field

from denoised.chat.parser import Piece


@dataclass(frozen=True)
class Admitted:
    pass


@dataclass(frozen=True)
class Finish:
    reason: str


@dataclass(frozen=True)
class Logprob:
    token: bytes
    logprob: float
    top: list[tuple[bytes, float]]


@dataclass(frozen=True)
class Part:
    choice: int
    content: Piece | Finish
    logprobs: list[Logprob] = field(default_factory=list)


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


Event = Admitted | Part | PreviewUpdate | Usage
