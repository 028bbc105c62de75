"""The open block, and the rules by which a step fills, edits, deletes and inserts its tokens."""

import numpy as np

from denoised.decoding.reply import TokenLogprobs
from denoised.steps.arrays import Flags, Floats, Ints

_NEW = -1  # the source of a position that an edit has made


class OpenBlock:
    """The part of a block that the reply may write. It starts as masks."""

    def __init__(self, length: int, mask: int) -> None:
        self.mask = mask
        self.tokens: Ints = np.full(length, mask, np.int32)
        self.original: Flags = np.ones(length, np.bool_)  # no edit made this position
        self.logprobs: list[TokenLogprobs | None] = [None] * length  # from the step that wrote it
        self.guesses = self.tokens.copy()  # of the last step, with their confidence
        self.confidence = np.zeros(length, np.float32)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def masks(self) -> Flags:
        masks: Flags = self.tokens == self.mask
        return masks

    @property
    def filled_length(self) -> int:
        """How many positions come before the first mask."""
        return int(np.append(self.masks, True).argmax())

    def logprobs_of(self, start: int, end: int) -> dict[int, TokenLogprobs]:
        """Returns the logprobs of these positions, by their distance from `start`."""
        return {index: found for index, found in enumerate(self.logprobs[start:end]) if found}

    def reshape(self, before: Ints, delete: int, split: int) -> None:
        """`delete` drops its position. `split` becomes a new mask, then its token from `before`."""
        sources = []
        for position, token in enumerate(self.tokens.tolist()):
            if token == split:
                sources.append(_NEW)
            if token != delete:
                sources.append(position)
        # The block keeps its length: it is cut, or padded with new masks.
        sources = (sources + [_NEW] * len(self))[: len(self)]
        is_new = np.array(sources) == _NEW
        kept = np.where(self.tokens == split, before, self.tokens)
        self.tokens = np.where(is_new, self.mask, kept[sources]).astype(np.int32)
        self.original = self.original[sources] & ~is_new
        self.logprobs = [self.logprobs[source] for source in sources]


def share_of_step(masks: int, steps: int, step: int) -> int:
    """Returns how many masks a step must fill, for all to be filled in time."""
    if step >= steps:
        return masks
    share, remainder = divmod(masks, steps)
    return share + 1 if step < remainder else share


def to_fill(masks: Flags, confidence: Floats, threshold: float, least: int) -> Flags:
    """Chooses every mask that is surer than the threshold, and at least the `least` surest."""
    chosen: Flags = masks & (confidence > threshold)
    surest_first = np.argsort(np.where(masks, -confidence, 1), kind="stable")
    chosen[surest_first[:least]] = True
    return chosen & masks
