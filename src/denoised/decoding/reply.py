"""The tokens of a reply that can no longer change."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from denoised.steps.arrays import Ints
from denoised.steps.sampling import SampleResult

if TYPE_CHECKING:
    from denoised.decoding.task import Task

FinishReason = Literal["stop", "length"]

MOST_RETRIES = 3  # of an empty reply
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for no probability at all


@dataclass(frozen=True)
class TokenLogprobs:
    """Log-probabilities in a slot, at the step that settled it."""

    logprob: float
    top: list[tuple[int, float]]
    rank: int = 0  # of a prompt's token, from 1

    @classmethod
    def of(cls, result: SampleResult, row: int, confidence: float, count: int) -> "TokenLogprobs":
        with np.errstate(divide="ignore"):
            logs = np.log([confidence, *result.candidate_confidence[row, :count]])
        own, *others = np.clip(logs, _LEAST_LOGPROB, 0).tolist()
        return cls(own, list(zip(result.candidates[row, :count].tolist(), others, strict=True)))


@dataclass(frozen=True)
class OptionScores:
    """The answer to one question of a decision."""

    probabilities: list[float]  # of its options; they sum to 1
    label_mass: float  # the share of the whole vocabulary's probability that the options had
    best_is_label: bool


Score = TokenLogprobs | OptionScores


@dataclass(frozen=True)
class Draft:
    """The current guesses for the slots after the final tokens."""

    tokens: list[int]
    confidence: list[float]
    settled: list[bool]


class Reply:
    def __init__(self, task: "Task") -> None:
        self._task = task
        self._taken = 0
        self.tokens: list[int] = []  # never the token that ends it, and never more than the limit
        self.logprobs: dict[int, TokenLogprobs] = {}  # by slot, where the task asks for them
        self.finish: FinishReason | None = None
        self.end: tuple[int, TokenLogprobs | None] | None = None  # the token that ended it
        self.scores: list[Score] = []  # of the prompt's tokens, or of a decision's questions
        self.blocks = 0
        self.retries = 0  # of an empty first canvas

    @property
    def room(self) -> int:
        return self._task.max_tokens - len(self.tokens)

    def extend(
        self,
        tokens: Ints,
        logprobs: dict[int, TokenLogprobs] | None = None,
        *,
        complete: bool = False,
    ) -> None:
        """Adds final tokens. `logprobs` are by index into them, and `complete` ends the reply."""
        if logprobs and (count := self._task.top_logprobs) is not None:
            for index, each in logprobs.items():
                self.logprobs[len(self.tokens) + index] = replace(each, top=each.top[:count])
        for token in tokens.tolist():
            if self.finish:
                break
            # End tokens are banned from early slots, but a deletion can move one there.
            if token in self._task.traits.end_tokens and len(self.tokens) >= self._task.min_tokens:
                self.finish, self.end = "stop", (token, self.logprobs.get(len(self.tokens)))
                break
            self.tokens.append(token)
            if not self.room:
                self.finish = "length"
        if complete:
            self.finish = "stop"

    def take_new(self) -> list[tuple[int, TokenLogprobs | None]]:
        slots, self._taken = range(self._taken, len(self.tokens)), len(self.tokens)
        return [(self.tokens[slot], self.logprobs.pop(slot, None)) for slot in slots]

    def take_scores(self) -> list[Score]:
        scores, self.scores = self.scores, []
        return scores
