"""What a scorer is: it asks a model what it expects at given positions, and writes no text."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from denoised.decoding.task import Task
from denoised.steps.arrays import Ints, shared_length
from denoised.steps.segment import Segment

BLANK = -1  # stands at a position that is to be predicted


@dataclass(frozen=True)
class Cloze:
    """A sequence with blanks. All are in its reply."""

    tokens: Ints
    reply_start: int
    padding: int = BLANK  # what may follow its last token; blanks, if the text could go on

    @property
    def blanks(self) -> Ints:
        return np.flatnonzero(self.tokens == BLANK).astype(np.int32)

    def padded(self, length: int, blank: int | Ints) -> Ints:
        """Returns this many of its tokens, with `blank` in each blank."""
        padding = np.full(max(length - len(self.tokens), 0), self.padding, np.int32)
        tokens = np.concatenate([self.tokens[:length], padding])
        return np.where(tokens == BLANK, blank, tokens).astype(np.int32)


class Scorer(ABC):
    """Plans steps for one context. Each plan must be run before the next is asked for.

    A plan is a list of segments: any prefill, and then one whose outputs are the predictions.
    """

    def __init__(self, task: Task[Any], prefilled: int) -> None:
        self.task = task
        self.stored = task.prompt.tokens[:prefilled]  # the tokens whose K/V is exact

    @abstractmethod
    def fill(self, cloze: Cloze) -> list[Segment]:
        """Predicts as many of the first blanks as one step can."""

    def score(self, tokens: Ints, first: int) -> list[Segment]:
        """Predicts the token at `first` from those before it, and later ones where that is free."""
        return self.fill(Cloze(np.append(tokens[:first], np.int32(BLANK)), first))

    def keep(self, tokens: Ints) -> int:
        """Notes that the plan stores these tokens, and returns how many the context has already."""
        known = shared_length(self.stored, tokens)
        self.stored = tokens
        return known
