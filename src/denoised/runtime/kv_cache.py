"""The contexts of the `graph` back end: the keys and values of each sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.ggml import F16, F32, Tensor, ggml
from denoised.runtime.placement import OUTPUT, Placement
from denoised.runtime.store import TensorStore, clear_rows, copy_rows, read_into, write
from denoised.steps.arrays import Floats, padded, rounded_up
from denoised.steps.segment import Attention, Segment

Halves = NDArray[np.float16]

# Keys and values are copied in blocks of this many positions. Our kernels reorder them within one.
BLOCK_TOKENS = 16

_LARGEST_TENSOR = 1 << 30  # Vulkan's largest buffer
_HALF_BYTES = 2
_MINUS_INFINITY_BITS = np.float16(-np.inf).view(np.uint16)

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
        """Whether a block of keys or of values is free of NaN."""
        if not self.packed_head:
            # Attention would have carried a NaN on to the block's last position.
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
        """Returns the width of one position's keys and values, in all layers of this kind."""
        return 2 * sum(layer.width for layer in self.layers if layer.window == window)

    def most_slices(self, tokens: int) -> int:
        """Returns how many contexts of this length one storage may hold."""
        widest = max(layer.width for layer in self.layers)
        slice_bytes = _HALF_BYTES * widest * (padded(tokens) + 1)
        return max(_LARGEST_TENSOR // slice_bytes, 1)


class KVStorage:
    """The tensors of several contexts, each in a slice, so that one operation can reach them all.

    A layer's keys and values live on the device of its weights. Where steps are padded, each tensor
    ends with a spare row: padding writes its keys and values there, and reads zeros from `soft`.
    """

    def __init__(
        self, layout: CacheLayout, placement: Placement, *, tokens: int, slices: int = 1
    ) -> None:
        self.serial = next(_serials)  # graphs refer to it, and an address can be reused
        self.layout = layout
        self.tokens = padded(tokens)
        self.slices = slices
        self.in_use = set(range(slices))
        self.on_gpus = placement.all_on_gpus
        self.store = TensorStore()
        spare_rows = 1 if self.on_gpus else 0
        shapes = []
        for device, layer in zip(placement.layers, layout.layers, strict=False):
            rows = slices * self.length(layer.window) + spare_rows
            shapes.append((device, (layer.width, rows)))
        self.keys = [self.store.new(device, F16, sizes) for device, sizes in shapes]
        self.values = [self.store.new(device, F16, sizes) for device, sizes in shapes]
        self.soft: Tensor | None = None
        if layout.soft_width:
            rows = slices * layout.step_rows + spare_rows
            self.soft = self.store.new(placement.layers[OUTPUT], F32, (layout.soft_width, rows))

    def length(self, window: int) -> int:
        """Returns the rows of one slice, in a layer with this window."""
        if not window:
            return self.tokens
        return min(self.tokens, padded(window - 1 + self.layout.step_rows))

    def contexts(self) -> list["KVCache"]:
        return [KVCache(self, index) for index in range(self.slices)]


class KVCache:
    """One sequence's slice. Position p is in row p modulo its length, so sliding layers wrap."""

    def __init__(self, storage: KVStorage, slice_index: int) -> None:
        self.storage = storage
        self.slice_index = slice_index
        self.layout = storage.layout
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
        storage = self.storage
        table = []
        for index, layer in enumerate(self.layout.layers):
            offset = _HALF_BYTES * layer.width * self.first_row(layer.window)
            keys = ggml.get_data(storage.keys[index]) + offset
            values = ggml.get_data(storage.values[index]) + offset
            table.append([keys, values, storage.length(layer.window)])
        return np.array(table, np.int64)

    def wrote(self, stop: int) -> None:
        """Notes that a step writes positions up to `stop`, which in a ring overwrites old ones."""
        for window, oldest in self.oldest.items():
            self.oldest[window] = max(oldest, stop - self.storage.length(window))

    def mask(self, segment: Segment, window: int, rows: range, keys: range) -> Halves:
        """Returns zero where a row may see a key, once the step's own keys are written."""
        last = segment.kv_length - 1
        key_rows = np.arange(keys.start, keys.stop, dtype=np.int32)
        key_positions = last - (last - key_rows) % self.storage.length(window)
        if segment.attention is Attention.CAUSAL:
            # A row of padding sees what the last real one does.
            own_rows = np.arange(rows.start, rows.stop).clip(max=len(segment.tokens) - 1)[:, None]
            oldest = segment.first_visible(window)[own_rows]
            newest = segment.visible_ends(window)[own_rows] - 1
        else:
            oldest = segment.first_visible(window)[:1, None]
            newest = np.array([[last]])
        is_hidden = (key_positions < oldest) | (key_positions > newest)
        # Multiplying the bits is several times faster than `np.where`, and a mask can be large.
        mask: Halves = (is_hidden * _MINUS_INFINITY_BITS).view(np.float16)
        return mask

    def copy_from(self, source: "KVCache", tokens: int) -> None:
        """Takes the first positions of another context, without leaving the device.

        Two rings differ in length only if the shorter never wraps, so each position keeps its row.
        """
        for window in self.layout.windows:
            lengths = source.storage.length(window), self.storage.length(window)
            count = min(rounded_up(tokens, BLOCK_TOKENS), *lengths)
            rows = slice(source.first_row(window), source.first_row(window) + count)
            pairs = zip(source._tensors(window), self._tensors(window), strict=True)
            for (_, theirs, _), (_, ours, _) in pairs:
                copy_rows(
                    None, source=theirs, rows=rows, target=ours, first_row=self.first_row(window)
                )
        self.oldest = dict(source.oldest)

    def export(self, window: int, start: int, blocks: Sequence[Halves]) -> bool:
        """Copies these layers' positions from `start` on to the host. Returns False for a NaN."""
        is_finite = True
        positions = sum(len(block) for block in blocks)
        for layer, tensor, columns in self._tensors(window):
            values = np.empty((positions, layer.width), np.float16)
            for row, piece in self._around_ring(values, start, window):
                read_into(piece, tensor, row)
            for block, part in zip(blocks, np.split(values, len(blocks)), strict=True):
                block[:, columns] = part
                is_finite &= layer.is_finite(part)
        return is_finite

    def restore(self, window: int, start: int, blocks: Sequence[Halves]) -> None:
        """Uploads blocks that `export` filled. A ring takes only as many of the last as fit."""
        for _, tensor, columns in self._tensors(window):
            values = np.concatenate([block[:, columns] for block in blocks])
            skipped = max(len(values) - self.storage.length(window), 0)
            for row, piece in self._around_ring(values[skipped:], start + skipped, window):
                write(tensor, piece, row)

    def _tensors(self, window: int) -> Iterator[tuple[LayerCache, Tensor, slice]]:
        """Yields the keys and the values of these layers, each with its columns in a block."""
        column = 0
        for index, layer in enumerate(self.layout.layers):
            if layer.window != window:
                continue
            for tensor in self.storage.keys[index], self.storage.values[index]:
                yield layer, tensor, slice(column, column + layer.width)
                column += layer.width

    def _around_ring(self, values: Halves, start: int, window: int) -> Iterator[tuple[int, Halves]]:
        """Cuts positions where the ring ends, and yields each piece with its first row."""
        length = self.storage.length(window)
        first_row = self.first_row(window)
        offset = start % length
        before_end = values[: length - offset]
        wrapped = values[length - offset :]
        if len(before_end):
            yield first_row + offset, before_end
        if len(wrapped):
            yield first_row, wrapped

    def clear(self) -> None:
        for window in self.layout.windows:
            for _, tensor, _ in self._tensors(window):
                clear_rows(tensor, self.first_row(window), self.storage.length(window))
        if self.storage.soft:
            clear_rows(self.storage.soft, self.first_soft_row, self.layout.step_rows)
        self.oldest = dict.fromkeys(self.oldest, 0)
        self.paused = None
        self.paused_rows = 0

    def free(self) -> None:
        """Frees the storage, if this is the last of its contexts."""
        self.storage.in_use.discard(self.slice_index)
        if not self.storage.in_use:
            self.storage.store.free()
        self.paused = None
        self.paused_rows = 0
