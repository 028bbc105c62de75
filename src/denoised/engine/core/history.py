"""What a job has put into its context, so that a new context can be given the same K/V.

After a prefill, the K/V before a step is that of its tokens, and is prefilled again. A canvas also
has the soft embeddings of its earlier steps, and a masked model's cache is stale on purpose. Those
are restored by running the same steps again.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from denoised.decoding.task import Task
from denoised.steps.segment import Segment, SegmentKind


class History:
    def __init__(self, task: Task[Any]) -> None:
        self._task = task
        self._has_prefill = task.parameters.shape.has_prefill
        self._tokens = task.prompt.tokens.copy()  # by position, as the last step there had them
        self._steps: list[Segment] = []  # that the next one may depend on

    def record(self, segment: Segment) -> None:
        if not self._depends_on_steps(segment):
            self._steps = []
        if not self._has_prefill:
            no_rows = segment.outputs[:0]
            stored = replace(segment, kind=SegmentKind.PREFILL, outputs=no_rows, sampling=None)
            self._steps.append(stored)
            return
        end = segment.start + len(segment.tokens)
        if end > len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * end)
        self._tokens[segment.start : end] = segment.tokens
        if segment.sampling and segment.sampling.soft_embeddings:
            self._steps.append(segment)

    def prefilled_before(self, segment: Segment) -> int:
        """Returns how many positions before this segment a prefill gives back."""
        return segment.start if self._has_prefill else 0

    def copied_before(self, segment: Segment) -> int:
        """Returns how many positions a copy of the context needs, or 0 if a copy is of no use."""
        if segment.conditioned:
            return 0
        if self._has_prefill:
            return segment.start
        if not self._depends_on_steps(segment):
            return 0
        return max(step.kv_length for step in self._steps)

    def steps_before(self, segment: Segment, prefilled: int) -> list[Segment]:
        """Returns the steps that make a context ready for this segment."""
        tokens = self._tokens[: self.prefilled_before(segment)].copy()
        chunks = list(self._task.prefill(tokens, prefilled))
        return chunks + self._steps if self._depends_on_steps(segment) else chunks

    def _depends_on_steps(self, segment: Segment) -> bool:
        if self._has_prefill:
            return segment.conditioned
        return len(segment.tokens) < segment.kv_length
