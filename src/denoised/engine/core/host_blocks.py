"""Blocks of keys and values in host memory, the least recently used of which go first."""

import math
import mmap
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
from cachetools import LRUCache

from denoised.runtime.kv_cache import BLOCK_TOKENS, CacheLayout, Halves, KVCache
from denoised.steps.arrays import divided_up, rounded_up

SPARE_BLOCKS = 4  # the next turn may part from a prompt a little before its end
_OVERHEAD = 1024  # bytes for a block's name and the Python objects that hold it

# A block's name, and the window of its layers. Global and sliding layers are kept apart, as only
# the end of a prefix is needed of the sliding ones.
Key = tuple[bytes, int]


def _cost(size: int) -> int:
    return rounded_up(size, mmap.PAGESIZE) + _OVERHEAD


def _block_bytes(layout: CacheLayout, window: int) -> int:
    return 2 * BLOCK_TOKENS * layout.row_width(window)


def _new_block(size: int) -> Halves:
    # Each block has its own mapping, so that eviction returns it to the system at once.
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, np.float16).reshape(BLOCK_TOKENS, -1)


class HostBlocks:
    def __init__(self, evicted: Callable[[bytes], None] = lambda _: None) -> None:
        self._evicted = evicted
        self._blocks = LRUCache[Key, Halves](math.inf, lambda block: _cost(block.nbytes))
        # Of sliding layers, and before the end of their prompt. Its next turn does not need these.
        self._evicted_first: OrderedDict[Key, None] = OrderedDict()
        self._limit = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._blocks

    @property
    def size(self) -> int:
        return int(self._blocks.currsize)

    def limit_to(self, size: int) -> None:
        self._limit = size
        self._shrink(size)

    def capacity(self, layout: CacheLayout) -> int:
        """Returns how many blocks fit, with all their layers."""
        return self._limit // sum(_cost(_block_bytes(layout, window)) for window in layout.windows)

    def touch(self, names: Sequence[bytes], layout: CacheLayout) -> None:
        """Marks them as used from last to first, so that a prompt is evicted from its end."""
        for from_end, name in enumerate(reversed(names)):
            for window in layout.windows:
                key = name, window
                if self._blocks.get(key) is None:
                    continue
                self._evicted_first.pop(key, None)
                if window and from_end >= divided_up(window, BLOCK_TOKENS) + SPARE_BLOCKS:
                    self._evicted_first[key] = None

    def upload(self, context: KVCache, names: Sequence[bytes], window: int, blocks: range) -> None:
        if blocks:
            kept = [self._blocks[names[index], window] for index in blocks]
            context.restore(window, blocks.start * BLOCK_TOKENS, kept)

    def copy_from(
        self, context: KVCache, names: Sequence[bytes], window: int, blocks: range
    ) -> None:
        """Copies those of the blocks that the context still holds, from the first that is new."""
        oldest = divided_up(context.oldest[window], BLOCK_TOKENS)
        first = max(blocks.start, oldest)
        while first < blocks.stop and (names[first], window) in self:
            first += 1
        new_names = names[first : blocks.stop]
        size = _block_bytes(context.layout, window)
        needed = len(new_names) * _cost(size)
        if not 0 < needed <= self._limit:
            return
        self._shrink(self._limit - needed)
        arrays = [_new_block(size) for _ in new_names]
        is_finite = context.export(window, first * BLOCK_TOKENS, arrays)
        if is_finite:  # a NaN would spoil later requests
            for name, array in zip(new_names, arrays, strict=True):
                self._blocks[name, window] = array

    def _shrink(self, size: int) -> None:
        while self.size > size:
            if self._evicted_first:
                key, _ = self._evicted_first.popitem(last=False)
                del self._blocks[key]
            else:
                key, _ = self._blocks.popitem()
            name, _ = key
            self._evicted(name)
