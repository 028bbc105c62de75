"""The tokens of a reply that can no longer change."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from denoised.steps import Ints, Summary

if TYPE_CHECKING:
    from denoised.decoding.task import Task

FinishReason = Literal["stop", "length"]

MOST_RETRIES = 3  # of an empty reply
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for no probability at all


@dataclass(frozen=True)
class Odds:
    """Log-probabilities in a slot, at the step that settled it."""

    logprob: float
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, summary: Summary, row: int, confidence: float, count: int) -> "Odds":
        with np.errstate(divide="ignore"):
            logs = np.log([confidence, *summary.candidate_confidence[row, :count]])
        own, *others = np.clip(logs, _LEAST_LOGPROB, 0).tolist()
        return cls(own, list(zip(summary.candidates[row, :count].tolist(), others, strict=True)))


@dataclass(frozen=True)
class Draft:
    """What stands behind the reply's end for now, slot by slot."""

    tokens: list[int]
    sureness: list[float]
    settled: list[bool]


class Reply:
    def __init__(self, task: "Task") -> None:
        self._task = task
        self._taken = 0
        self.tokens: list[int] = []  # never an end token, and never more than the limit
        self.odds: dict[int, Odds] = {}  # by slot, where the task asks for them
        self.finish: FinishReason | None = None
        self.blocks = 0
        self.retries = 0  # of an empty first canvas

    @property
    def room(self) -> int:
        return self._task.max_tokens - len(self.tokens)

    def extend(
        self, tokens: Ints, odds: dict[int, Odds] | None = None, *, complete: bool = False
    ) -> None:
        """`odds` are by index into `tokens`. `complete` ends the reply as an end token would."""
        if odds and (count := self._task.top_logprobs) is not None:
            for index, each in odds.items():
                self.odds[len(self.tokens) + index] = Odds(each.logprob, each.top[:count])
        for token in tokens.tolist():
            if self.finish:
                break
            if token in self._task.traits.end_tokens:
                self.finish = "stop"
                break
            self.tokens.append(token)
            if not self.room:
                self.finish = "length"
        if complete:
            self.finish = "stop"

    def take_new(self) -> tuple[list[int], list[Odds]]:
        slots, self._taken = range(self._taken, len(self.tokens)), len(self.tokens)
        return self.tokens[slots.start :], [self.odds.pop(i) for i in slots if i in self.odds]
