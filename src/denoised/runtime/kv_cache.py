"""A context of the `graph` back end: the keys and values of one sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

from denoised.footprint import padded
from denoised.runtime.ggml import F16, F32, Tensor
from denoised.runtime.placement import OUTPUT, Placement
from denoised.runtime.store import TensorStore, read_into, write
from denoised.steps import Attention, Floats, Segment

Halves = NDArray[np.float16]

_serials = count()


@dataclass(frozen=True)
class LayerCache:
    width: int  # of a row of keys
    window: int = 0  # a sliding layer sees this many positions, its own included


@dataclass(frozen=True)
class CacheLayout:
    layers: list[LayerCache]
    step_rows: int = 0  # the most that one sequence has in a step; 0 is all of it
    soft_width: int = 0  # of the soft embeddings that a step keeps for the next


class KVCache:
    """A layer's keys and values live on the device of its weights.

    Position p is kept in row p modulo the layer's length, so a sliding layer is a ring.
    """

    def __init__(self, layout: CacheLayout, placement: Placement, tokens: int) -> None:
        self.serial = next(_serials)  # graphs refer to it, and an address can be reused
        self.layout = layout
        self._tokens = padded(tokens)
        self.store = TensorStore()
        shapes = [
            (placement.layers[index], (layer.width, self.length(layer.window)))
            for index, layer in enumerate(layout.layers)
        ]
        self.keys = [self.store.new(device, F16, sizes) for device, sizes in shapes]
        self.values = [self.store.new(device, F16, sizes) for device, sizes in shapes]
        self.paused_rows = 0  # of a pass that is partly done
        self.paused: Floats | None = None  # their residual stream, once it had to leave the device
        self.soft: Tensor | None = None
        if layout.soft_width:
            sizes = layout.soft_width, layout.step_rows
            self.soft = self.store.new(placement.layers[OUTPUT], F32, sizes)

    def length(self, window: int) -> int:
        if not window:
            return self._tokens
        return min(self._tokens, padded(window - 1 + self.layout.step_rows))

    def keys_in_view(self, segment: Segment, window: int = 0) -> int:
        if segment.attention is Attention.BIDIRECTIONAL:
            return segment.kv_length  # exactly, so that it needs no mask
        return min(padded(segment.kv_length), self.length(window))

    def mask(self, segment: Segment, window: int) -> np.ndarray:
        """Zero where a row may see a key, once the step's own keys are written."""
        last = segment.kv_length - 1
        held = last - (last - np.arange(self.keys_in_view(segment, window))) % self.length(window)
        if segment.attention is Attention.CAUSAL:
            anchor, block = segment.positions[:, None], segment.causal_block
            newest = anchor // block * block + block - 1
        else:
            # A canvas's window does not slide with its rows: all see the same end of the prefix.
            newest, anchor = np.array([[last]]), np.array([[segment.start]])
        oldest = np.maximum(anchor - window + 1, 0) if window else 0
        mask = np.where((oldest <= held) & (held <= newest), np.float16(0), np.float16(-np.inf))
        return np.broadcast_to(mask, (len(segment.tokens), len(held)))

    @property
    def row_width(self) -> int:
        """Of one position's keys and values, in all layers."""
        return 2 * sum(layer.width for layer in self.layout.layers)

    def export(self, start: int, stop: int, blocks: Sequence[Halves]) -> bool:
        """Fills equal blocks with positions from `start` on, if every ring still holds them."""
        if any(stop - start > self.length(layer.window) for layer in self.layout.layers):
            return False
        for tensor, columns, window in self._parts():
            values = np.empty((sum(map(len, blocks)), columns.stop - columns.start), np.float16)
            for row, piece in self._around_ring(values, start, window):
                read_into(piece, tensor, row)
            for block, own in zip(blocks, np.split(values, len(blocks)), strict=True):
                block[:, columns] = own
        return True

    def restore(self, blocks: Sequence[Halves]) -> None:
        """Takes exported blocks from position 0 on. A sliding layer needs only the last few."""
        size = len(blocks[0])
        for tensor, columns, window in self._parts():
            first = max(size * len(blocks) - window, 0) if window else 0
            values = np.concatenate([block[:, columns] for block in blocks[first // size :]])
            for row, piece in self._around_ring(values[first % size :], first, window):
                write(tensor, piece, row)

    def _parts(self) -> Iterator[tuple[Tensor, slice, int]]:
        at = 0
        for layer, *tensors in zip(self.layout.layers, self.keys, self.values, strict=True):
            for tensor in tensors:
                yield tensor, slice(at, at + layer.width), layer.window
                at += layer.width

    def _around_ring(self, values: Halves, start: int, window: int) -> list[tuple[int, Halves]]:
        row, length = start % self.length(window), self.length(window)
        pieces = (row, values[: length - row]), (0, values[length - row :])
        return [(row, piece) for row, piece in pieces if len(piece)]

    def clear(self) -> None:
        self.store.clear()
        self.paused, self.paused_rows = None, 0

    def free(self) -> None:
        self.store.free()
        self.paused, self.paused_rows = None, 0
