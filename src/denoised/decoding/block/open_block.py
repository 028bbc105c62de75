"""The open block, and the rules by which a step fills, edits, deletes and inserts its tokens."""

from dataclasses import dataclass

import numpy as np

from denoised.decoding.reply import TokenLogprobs
from denoised.steps.arrays import Flags, Floats, Ints


@dataclass(kw_only=True)
class Slots:
    """The part of a block that the reply may write."""

    mask: int
    tokens: Ints
    original: Flags  # it was there at the start, and no edit made it
    logprobs: list[TokenLogprobs | None]  # at the step that wrote it

    @classmethod
    def masked(cls, count: int, mask: int) -> "Slots":
        return cls(
            mask=mask,
            tokens=np.full(count, mask, np.int32),
            original=np.ones(count, np.bool_),
            logprobs=[None] * count,
        )

    @property
    def masks(self) -> Flags:
        masks: Flags = self.tokens == self.mask
        return masks

    def reshape(self, before: Ints, delete: int, split: int) -> None:
        """DELETE drops its slot. SPLIT becomes a new mask, then what its slot held `before`."""
        copies = 1 + (self.tokens == split) - (self.tokens == delete).astype(int)
        sources = np.repeat(np.arange(len(copies)), copies)
        is_new = np.append(sources[:-1] == sources[1:], False)[: len(sources)]
        # The block keeps its length: it is cut, or padded with new masks.
        sources = np.append(np.where(is_new, -1, sources), [-1] * len(copies))[: len(copies)]
        kept = np.where(self.tokens == split, before, self.tokens)
        self.tokens = np.where(sources < 0, self.mask, kept[sources]).astype(np.int32)
        self.original = self.original[sources] & (sources >= 0)
        self.logprobs = [self.logprobs[each] for each in sources]


def share_of_step(slots: int, steps: int, step: int) -> int:
    """How many masks a step must fill, for all to be filled in time."""
    return slots // steps + (step < slots % steps) if step < steps else slots


def to_fill(masks: Flags, confidence: Floats, threshold: float, least: int) -> Flags:
    """Every mask that is surer than the threshold, or else the `least` surest."""
    chosen: Flags = masks & (confidence > threshold)
    chosen[np.argsort(np.where(masks, -confidence, 1), kind="stable")[:least]] = True
    return chosen & masks
