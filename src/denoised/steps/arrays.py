"""The types of a step's arrays, and the rounding of their sizes."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

# Context sizes and KV lengths are multiples of this, as CUDA's flash attention requires.
ROW_MULTIPLE = 256


def every_row(count: int) -> Ints:
    return np.arange(count, dtype=np.int32)


def divided_up(count: int, unit: int) -> int:
    return (count + unit - 1) // unit


def rounded_up(count: int, unit: int) -> int:
    return divided_up(count, unit) * unit


def rounded_down(count: int, unit: int) -> int:
    return count // unit * unit


def padded(rows: int) -> int:
    return rounded_up(rows, ROW_MULTIPLE)


def shared_length(one: Ints, other: Ints) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
