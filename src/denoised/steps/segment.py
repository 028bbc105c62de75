"""A segment is one sequence's part of a step, and an output is what the step gives back for it."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import numpy as np

from denoised.steps.arrays import Floats, Ints
from denoised.steps.sampling import SampleResult, SampleSpec, joined, sample

MOST_HOST_OUTPUTS = 512  # rows of logits that a llama.cpp context holds; more take another pass

# The layers in which the rows of an image see each other in both directions. With "sliding" the
# window still applies, as in Google's Gemma 4. With "all" it does not, as in `transformers`.
TwoWay = Literal["sliding", "all"]


class Attention(Enum):
    BIDIRECTIONAL = auto()  # every row sees the first `kv_length` positions
    CAUSAL = auto()  # prefill: a row sees its own causal block, and all before it
    CANVAS = auto()  # every row sees the prefix and all the other rows
    BLOCK = auto()  # a row sees the prefix, and the rows up to its `last_visible`


class SegmentKind(Enum):
    PREFILL = auto()  # stores the K/V of tokens that are final, and needs no logits
    DECODE = auto()  # predicts tokens


@dataclass(frozen=True)
class Embeddings:
    """Rows that enter the first layer as they are, in place of some tokens' embeddings."""

    first_row: int  # an index into the segment's tokens
    values: Floats  # one row of the model's width for each token
    two_way: TwoWay | None = None

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.values))


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One sequence's work in a step. Its K/V replaces what the context held at these positions."""

    tokens: Ints
    start: int
    kv_length: int
    attention: Attention
    outputs: Ints  # indices into `tokens` of the rows that need logits
    kind: SegmentKind = SegmentKind.DECODE
    sampling: SampleSpec | None = None  # of those rows; None leaves only their logits to read
    embeddings: tuple[Embeddings, ...] = ()
    conditioned: bool = False  # add the soft embeddings that the last step kept
    causal_block: int = 1  # with causal attention, rows see each other in blocks of this many
    last_visible: Ints | None = None  # for each row, an index into `tokens`; None is the last
    draft_rows: int = 0  # the draft adapter, if there is one, applies to this many last rows

    @property
    def positions(self) -> Ints:
        return np.arange(self.start, self.start + len(self.tokens), dtype=np.int32)

    def first_visible(self, window: int) -> Ints:
        """For each row, the first position that it sees in a layer with this window."""
        if not window:
            return np.zeros(len(self.tokens), np.int32)
        if self.attention is Attention.CAUSAL:
            firsts: Ints = np.maximum(self.positions - window + 1, 0)
            for image in self.embeddings:
                if image.two_way == "all":
                    firsts[image.rows] = np.minimum(
                        firsts[image.rows], self.start + image.first_row
                    )
            return firsts
        # A canvas's window does not slide with its rows: all see the same end of the prefix.
        return np.full(len(self.tokens), max(self.start - window + 1, 0), np.int32)

    def visible_ends(self, window: int) -> Ints:
        """For each row, the position after the last that it sees in a layer with this window."""
        if self.attention is Attention.CAUSAL:
            block_ends = (self.positions // self.causal_block + 1) * self.causal_block
            ends: Ints = np.minimum(block_ends, self.kv_length)
            for image in self.embeddings:
                image_end = self.start + image.rows.stop
                if image.two_way == "all":
                    ends[image.rows] = image_end
                elif image.two_way == "sliding" and window:
                    ends[image.rows] = np.minimum(self.positions[image.rows] + window, image_end)
            return ends
        if self.last_visible is not None:
            return self.last_visible + np.int32(self.start + 1)
        return np.full(len(self.tokens), self.kv_length, np.int32)

    @property
    def is_prefill(self) -> bool:
        return self.kind is SegmentKind.PREFILL


@dataclass(frozen=True)
class Output:
    """What a step gives back for one segment."""

    samples: SampleResult  # it has no rows where the segment has no `sampling`
    logits: Callable[[Ints], Floats]  # whole rows, by index into `outputs`, until the next step


# The work of a decoder: it yields a segment for each step, and is sent that segment's output.
Steps = Generator[Segment, Output, None]


def host_output(logits: Floats, spec: SampleSpec | None) -> Output:
    return Output(sample(logits, spec) if spec else joined([]), logits.__getitem__)
