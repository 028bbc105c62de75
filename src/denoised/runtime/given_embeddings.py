"""Fills the inputs that put a segment's own embeddings in the place of its tokens'.

The graph stacks the looked-up rows on top of the given ones, and selects one for each row.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from denoised.runtime.groups import Group
from denoised.steps.arrays import Floats, Ints, every_row


def given_values(size: int, width: int, groups: Sequence[Group]) -> Floats:
    """Returns a row for each row of the batch: its given embedding, or else zeros."""
    given = np.zeros((size, width), np.float32)
    for rows, values in _placed(groups):
        if values.shape[1:] != (width,):
            raise ValueError(f"embeddings of shape {values.shape} do not have the width {width}")
        given[rows] = values
    return given


def selected_rows(size: int, groups: Sequence[Group]) -> Ints:
    """Returns the row of the stack that each row of the batch takes."""
    selected = every_row(size)
    for rows, _ in _placed(groups):
        selected[rows] = size + np.arange(rows.start, rows.stop)
    return selected


def _placed(groups: Sequence[Group]) -> Iterator[tuple[slice, Floats]]:
    """Yields each run of given embeddings, with its rows in the batch."""
    group_start = 0
    for group in groups:
        for member in group.members:
            tokens = len(member.segment.tokens)
            for embeddings in member.segment.embeddings:
                first = embeddings.first_row
                count = len(embeddings.values)
                if first < 0 or first + count > tokens:  # they would reach another request's rows
                    raise ValueError(
                        f"{count} embeddings from row {first} do not fit a segment of {tokens}"
                    )
                start = group_start + member.start + first
                yield slice(start, start + count), embeddings.values
        group_start += group.shape.size
