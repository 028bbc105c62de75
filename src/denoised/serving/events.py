"""What a running request tells the API. Every dialect reads this one stream."""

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


@dataclass(frozen=True)
class Usage:
    """The last event."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    steps: int


Event = Admitted | Part | Usage
