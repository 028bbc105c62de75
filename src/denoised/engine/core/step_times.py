"""Learns what a row costs from the steps that the engine takes, to choose the length of drafts.

A step reads the weights once and each sequence's keys once, and every row then does its arithmetic
against both. So its time is close to a weighted sum of a few counts. We fit the weights by least
squares, and old steps fade.
"""

from collections.abc import Sequence

import numpy as np

from denoised.steps.segment import Segment
from denoised.steps.stats import StepCost

_KEYS_A_UNIT = 4096  # which gives the counts similar sizes
_MEMORY = 0.99  # the share of its weight that a step keeps after the next one
# How hard each weight is pulled to zero, in steps and in the order of `_counts`. These decide where
# all recent steps had one shape. Rows then seem cheap after steps of few rows, and costly after
# steps of many. So another length of draft is tried, which gives the fit the data that it lacks.
_PULLS = np.array([1e-4, 1e-2, 1e-4, 1e-2, 1e-1])


class StepTimes:
    def __init__(self) -> None:
        self._products = np.zeros((len(_PULLS), len(_PULLS)))
        self._sums = np.zeros(len(_PULLS))
        self._latest_seconds = 0.0

    def record(self, segments: Sequence[Segment], seconds: float) -> None:
        # Errors count in proportion to the step's time, so that one stalled step changes little.
        relative = _counts(segments) / seconds
        self._products = _MEMORY * self._products + np.outer(relative, relative)
        self._sums = _MEMORY * self._sums + relative
        self._latest_seconds = seconds

    def cost(self, keys: int, batch_size: int) -> StepCost:
        """Returns the seconds for a sequence of this length, which shares steps with others."""
        if not self._latest_seconds:
            return StepCost(fixed=1, row=0, adapter=0)
        pulls = np.diag(_PULLS) / self._latest_seconds**2
        weights = np.linalg.solve(self._products + pulls, self._sums).tolist()
        step, row, key, row_and_key, adapter = weights
        length = keys / _KEYS_A_UNIT
        fixed = step / batch_size + key * length
        return StepCost(
            fixed=max(fixed, 1e-6),
            row=max(row + row_and_key * length, 0),
            adapter=max(adapter / batch_size, 0),
        )


def _counts(segments: Sequence[Segment]) -> np.ndarray:
    rows = np.array([len(segment.tokens) for segment in segments])
    lengths = np.array([segment.kv_length for segment in segments]) / _KEYS_A_UNIT
    uses_adapter = any(segment.draft_rows for segment in segments)
    return np.array([1, rows.sum(), lengths.sum(), rows @ lengths, uses_adapter])
