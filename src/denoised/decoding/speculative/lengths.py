"""Chooses the length of draft that promises the most tokens for their cost."""

import numpy as np

from denoised.steps.arrays import Floats
from denoised.steps.stats import StepCost

# A pass has one row more than its draft. There are few lengths, as each needs its own graph.
_LENGTHS = 0, 1, 3, 7, 15, 31
_MEMORY = 0.8  # the share of their weight that earlier rounds keep after each round
_USUAL_RATE = 0.75
_DRIFT = 0.1


class _AcceptanceRate:
    """The share of drafted tokens that were accepted, mostly in the last few rounds."""

    def __init__(self) -> None:
        self._tried = 2.0
        self._accepted = _USUAL_RATE * self._tried

    @property
    def value(self) -> float:
        return self._accepted / self._tried

    def record(self, *, tried: int, accepted: int) -> None:
        if tried > 0:
            self._tried = _MEMORY * self._tried + tried
            self._accepted = _MEMORY * self._accepted + accepted

    def drift(self) -> None:
        """Moves a low rate back towards the usual one, so that drafts are tried again."""
        self._accepted += _DRIFT * max(_USUAL_RATE * self._tried - self._accepted, 0)


class DraftLengths:
    def __init__(self) -> None:
        self._first = _AcceptanceRate()  # of a draft's first token
        self._later = _AcceptanceRate()  # of each later one, if all before it were accepted

    def worth_drafting(self, most: int, cost: StepCost) -> int:
        """Returns the length for a draft that takes a pass of its own."""
        chances = self._chances(most)

        def speed(length: int) -> float:
            verifying = cost.of(length + 1)
            drafting = verifying + cost.adapter if length else 0
            return float(1 + chances[:length].sum()) / (drafting + verifying)

        return max(_lengths(most), key=speed)

    def worth_verifying(self, confidence: Floats, cost: StepCost, *, paid: float) -> int:
        """Returns how much of a draft to verify, by its own confidence. `paid` is what it cost."""
        chances = confidence.cumprod()

        def speed(length: int) -> float:
            return float(1 + chances[:length].sum()) / (paid + cost.of(length + 1))

        return max(_lengths(len(confidence)), key=speed)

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


def _lengths(most: int) -> list[int]:
    return sorted({min(length, most) for length in _LENGTHS})
