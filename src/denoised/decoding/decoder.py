"""What a decoder is: a generator that yields segments, and is sent their outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from denoised.decoding.constrained import Matcher
from denoised.decoding.reply import Preview, Reply
from denoised.steps.segment import Output, Segment, Steps
from denoised.steps.stats import StepCost


class Decoder(Protocol):
    """Does one task."""

    reply: Reply

    def steps(self) -> Steps:
        """Yields each step's segment and is sent its output, until the reply is finished."""

    def preview(self) -> Preview:
        """Returns the present guesses for the positions after the reply's final tokens."""


class Spelling(Protocol):
    def piece(self, token: int, /) -> bytes: ...

    def tokens_of(self, text: bytes) -> list[int]:
        """Returns plain tokens that spell exactly this text, or none if there are no such."""


def _typical_cost(_length: int) -> StepCost:
    return StepCost(fixed=1, row=0.04, adapter=0.08)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What the engine gives a decoder besides its task."""

    prefilled: int = 0  # tokens of the prompt that the context holds already
    matcher: Matcher | None = None
    spelling: Spelling | None = None
    step_cost: Callable[[int], StepCost] = _typical_cost  # at a given length of the sequence


def advance(steps: Steps, output: Output) -> Segment | None:
    """Returns a decoder's next segment, or None once its reply is finished."""
    try:
        return steps.send(output)
    except StopIteration:
        return None
