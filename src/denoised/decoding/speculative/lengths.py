"""Chooses the length of draft that promises the most tokens for their cost."""

import numpy as np

from denoised.steps.arrays import Floats
from denoised.steps.stats import StepCost

# A pass has one row more than its draft. There are few lengths, as each needs its own graph.
_LENGTHS = 0, 1, 3, 7, 15, 31
LONGEST_DRAFT = _LENGTHS[-1]
_MEMORY = 0.8  # the share of their weight that earlier rounds keep after each round
_USUAL_RATE = 0.75
_DRIFT = 0.1


class AcceptanceRate:
    """The share of drafted tokens that were accepted, mostly in the last few rounds."""

    def __init__(self, usual: float = _USUAL_RATE, memory: float = _MEMORY) -> None:
        self._usual = usual
        self._memory = memory
        self._tried = 0.4 / (1 - memory)  # so that the usual rate counts for a few rounds
        self._accepted = usual * self._tried

    @property
    def value(self) -> float:
        return self._accepted / self._tried

    def record(self, *, tried: int, accepted: int) -> None:
        if tried > 0:
            self._tried = self._memory * self._tried + tried
            self._accepted = self._memory * self._accepted + accepted

    def drift(self) -> None:
        """Moves a low rate back towards the usual one, so that drafts are tried again."""
        self._accepted += _DRIFT * max(self._usual * self._tried - self._accepted, 0)


class DraftLengths:
    def __init__(self) -> None:
        self._first = AcceptanceRate()  # of a draft's first token
        self._later = AcceptanceRate()  # of each later one, if all before it were accepted

    def worth_drafting(self, most: int, cost: StepCost) -> int:
        """Returns the length for a draft that takes a pass of its own."""
        return max(_lengths(most), key=lambda length: self.speed_of_drafting(length, cost))

    def speed_of_drafting(self, length: int, cost: StepCost) -> float:
        verifying = cost.of(length + 1)
        drafting = verifying + cost.adapter if length else 0
        return float(1 + self._chances(length).sum()) / (drafting + verifying)

    def worth_adding(self, most: int, chance: float, cost: StepCost) -> int:
        """Returns the masks to add to a causal pass. They count if its draft holds, by `chance`."""
        chances = chance * self._chances(most)

        def gain(length: int) -> float:
            # The next pass verifies a guess unless it is unsure.
            verified_rows = np.minimum(2 * chances[:length], 1).sum()
            added = cost.row * (length + verified_rows) + (cost.adapter if length else 0)
            return float(cost.of(1) * chances[:length].sum() - added)

        return max(_lengths(most), key=gain)

    def record(self, *, drafted: int, accepted: int) -> None:
        if not drafted:
            self._first.drift()
            self._later.drift()
            return
        tried = min(drafted, accepted + 1)  # the tokens after the first wrong one say nothing
        self._first.record(tried=1, accepted=min(accepted, 1))
        self._later.record(tried=tried - 1, accepted=accepted - 1)

    def _chances(self, length: int) -> Floats:
        """Returns, for each token of a draft, the chance that it and all before it hold."""
        chances: Floats = self._first.value * self._later.value ** np.arange(length)
        return chances


def best_length(chances: Floats, cost: StepCost, *, paid: float = 0) -> tuple[int, float]:
    """Returns how much of a draft to verify, and the tokens that this promises for their cost.

    `chances` are those that each token and all before it hold. `paid` is what the draft cost.
    """
    speeds = {
        length: float(1 + chances[:length].sum()) / (paid + cost.of(length + 1))
        for length in _lengths(len(chances))
    }
    return max(speeds.items(), key=lambda pair: pair[1])


def _lengths(most: int) -> list[int]:
    return sorted({min(length, most) for length in _LENGTHS})
