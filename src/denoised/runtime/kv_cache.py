"""The contexts of the `graph` back end: the keys and values of each sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.ggml import F16, F32, Tensor, ggml
from denoised.runtime.placement import OUTPUT, Placement
from denoised.runtime.store import TensorStore, clear_rows, read_into, write
from denoised.steps.arrays import Floats, padded
from denoised.steps.segment import Attention, Segment

Halves = NDArray[np.float16]

# Keys and values are copied in blocks of this many positions. Our kernels reorder them within one.
BLOCK_TOKENS = 16

_LARGEST_TENSOR = 1 << 30  # Vulkan's largest buffer
_MINUS_INFINITY = np.float16(-np.inf).view(np.uint16)

_serials = count()


@dataclass(frozen=True, kw_only=True)
class LayerCache:
    heads: int
    head_size: int
    window: int = 0  # a sliding layer sees this many positions, its own included
    # The 16-bit numbers that a head takes in the layout of our kernels. None is rows of F16.
    packed_head: int | None = None

    @property
    def width(self) -> int:
        """The 16-bit numbers that one position's keys take."""
        return self.heads * (self.packed_head or self.head_size)

    def is_finite(self, block: Halves) -> bool:
        """Whether a block of keys or of values is free of NaN. One would reach its last row."""
        if not self.packed_head:
            return bool(np.isfinite(block[-1]).all())
        scales = block.reshape(self.heads, -1).view(np.float32)[:, -BLOCK_TOKENS:]
        return bool(np.isfinite(scales).all())


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    layers: list[LayerCache]
    step_rows: int = 0  # the most that one sequence has in a step; 0 is all of it
    soft_width: int = 0  # of the soft embeddings that a step keeps for the next
    has_adapter: bool = False  # so that the rows of a draft need a graph that applies it

    @cached_property
    def windows(self) -> list[int]:
        """The kinds of layer, by their window. 0 is the global layers."""
        return sorted({layer.window for layer in self.layers})

    @property
    def is_packed(self) -> bool:
        return self.layers[0].packed_head is not None

    def row_width(self, window: int) -> int:
        """Of one position's keys and values, in all layers of this kind."""
        return 2 * sum(layer.width for layer in self.layers if layer.window == window)

    def most_slices(self, tokens: int) -> int:
        """How many contexts of this length one storage may hold."""
        widest = max(layer.width for layer in self.layers)
        return max(_LARGEST_TENSOR // (2 * widest * (padded(tokens) + 1)), 1)


class KVStorage:
    """The tensors of several contexts, each in a slice, so that one operation can reach them all.

    A layer's keys and values live on the device of its weights. Where steps are padded, each tensor
    ends with a spare row: padding writes its keys and values there, and reads zeros from `soft`.
    """

    def __init__(
        self, layout: CacheLayout, placement: Placement, tokens: int, slices: int = 1
    ) -> None:
        self.serial = next(_serials)  # graphs refer to it, and an address can be reused
        self.layout, self.tokens, self.slices = layout, padded(tokens), slices
        self.store, self.in_use = TensorStore(), set(range(slices))
        self.on_gpus = placement.all_on_gpus
        shapes = [
            (device, (layer.width, slices * self.length(layer.window) + self.on_gpus))
            for device, layer in zip(placement.layers, layout.layers, strict=False)
        ]
        self.keys = [self.store.new(device, F16, sizes) for device, sizes in shapes]
        self.values = [self.store.new(device, F16, sizes) for device, sizes in shapes]
        self.soft: Tensor | None = None
        if layout.soft_width:
            sizes = layout.soft_width, slices * layout.step_rows + self.on_gpus
            self.soft = self.store.new(placement.layers[OUTPUT], F32, sizes)

    def length(self, window: int) -> int:
        """The rows of one slice, in a layer with this window."""
        if not window:
            return self.tokens
        return min(self.tokens, padded(window - 1 + self.layout.step_rows))

    def contexts(self) -> list["KVCache"]:
        return [KVCache(self, index) for index in range(self.slices)]


class KVCache:
    """One sequence's slice. Position p is in row p modulo the length: a sliding layer is a ring."""

    def __init__(self, storage: KVStorage, slice_index: int) -> None:
        self.storage, self.slice_index, self.layout = storage, slice_index, storage.layout
        # For each window, the first position that no later one has overwritten.
        self.oldest = dict.fromkeys(self.layout.windows, 0)
        self.paused_rows = 0  # of a pass that is partly done
        self.paused: Floats | None = None  # their residual stream, once it had to leave the device

    def first_row(self, window: int) -> int:
        return self.slice_index * self.storage.length(window)

    @property
    def first_soft_row(self) -> int:
        return self.slice_index * self.layout.step_rows

    @cached_property
    def addresses(self) -> NDArray[np.int64]:
        """A `LayerCache` of kernels/attention/pieces.h for each layer."""
        storage, found = self.storage, []
        for layer, keys, values in zip(
            self.layout.layers, storage.keys, storage.values, strict=True
        ):
            offset = 2 * layer.width * self.first_row(layer.window)
            starts = ggml.get_data(keys) + offset, ggml.get_data(values) + offset
            found.append([*starts, storage.length(layer.window)])
        return np.array(found, np.int64)

    def wrote(self, stop: int) -> None:
        for window, oldest in self.oldest.items():
            self.oldest[window] = max(oldest, stop - self.storage.length(window))

    def mask(self, segment: Segment, window: int, rows: range, keys: range) -> Halves:
        """Zero where a row may see a key, once the step's own keys are written."""
        last = segment.kv_length - 1
        places = np.arange(keys.start, keys.stop, dtype=np.int32)
        held = last - (last - places) % self.storage.length(window)
        if segment.attention is Attention.CAUSAL:
            positions = segment.start + np.arange(rows.start, rows.stop, dtype=np.int32)
            anchor, block = np.minimum(positions, last)[:, None], segment.causal_block
            newest = anchor // block * block + block - 1
        else:
            # A canvas's window does not slide with its rows: all see the same end of the prefix.
            newest, anchor = np.array([[last]]), np.array([[segment.start]])
        oldest = np.maximum(anchor - window + 1, 0) if window else 0
        mask: Halves = (((held < oldest) | (held > newest)) * _MINUS_INFINITY).view(np.float16)
        return mask

    def export(self, window: int, start: int, blocks: Sequence[Halves]) -> bool:
        """Fills blocks with these layers' positions from `start` on. Returns False for a NaN."""
        is_finite = True
        for layer, tensor, columns in self._parts(window):
            values = np.empty((sum(map(len, blocks)), columns.stop - columns.start), np.float16)
            for row, piece in self._around_ring(values, start, window):
                read_into(piece, tensor, row)
            for block, own in zip(blocks, np.split(values, len(blocks)), strict=True):
                block[:, columns] = own
                is_finite &= layer.is_finite(own)
        return is_finite

    def restore(self, window: int, start: int, blocks: Sequence[Halves]) -> None:
        for _, tensor, columns in self._parts(window):
            values = np.concatenate([block[:, columns] for block in blocks])
            extra = max(len(values) - self.storage.length(window), 0)
            for row, piece in self._around_ring(values[extra:], start + extra, window):
                write(tensor, piece, row)

    def _parts(self, window: int) -> Iterator[tuple[LayerCache, Tensor, slice]]:
        at, storage = 0, self.storage
        for layer, *tensors in zip(self.layout.layers, storage.keys, storage.values, strict=True):
            for tensor in tensors if layer.window == window else ():
                yield layer, tensor, slice(at, at + layer.width)
                at += layer.width

    def _around_ring(self, values: Halves, start: int, window: int) -> list[tuple[int, Halves]]:
        length, first = self.storage.length(window), self.first_row(window)
        row = start % length
        pieces = (row, values[: length - row]), (0, values[length - row :])
        return [(first + row, piece) for row, piece in pieces if len(piece)]

    def clear(self) -> None:
        for window in self.layout.windows:
            for _, tensor, _ in self._parts(window):
                clear_rows(tensor, self.first_row(window), self.storage.length(window))
        if self.storage.soft:
            clear_rows(self.storage.soft, self.first_soft_row, self.layout.step_rows)
        self.oldest = dict.fromkeys(self.oldest, 0)
        self.paused, self.paused_rows = None, 0

    def free(self) -> None:
        """The memory goes back with the last of the storage's contexts."""
        self.storage.in_use.discard(self.slice_index)
        if not self.storage.in_use:
            self.storage.store.free()
        self.paused, self.paused_rows = None, 0
