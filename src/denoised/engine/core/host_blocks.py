"""Blocks of keys and values in host memory, the least recently used of which go first."""

import math
import mmap
from collections.abc import Callable, Sequence

import numpy as np
from cachetools import LRUCache

from denoised.runtime.kv_cache import BLOCK_TOKENS, CacheLayout, Halves, KVCache
from denoised.steps.arrays import rounded_up

_OVERHEAD = 1024  # bytes for a block's name and the Python objects that hold it

# A block's name, and the window of its layers. Global and sliding layers are kept apart, as only
# the end of a prefix is needed of the sliding ones.
Key = tuple[bytes, int]


def _cost(size: int) -> int:
    return rounded_up(size, mmap.PAGESIZE) + _OVERHEAD


class HostBlocks:
    def __init__(self, evicted: Callable[[bytes], None] = lambda _: None) -> None:
        self._evicted = evicted
        self._blocks = LRUCache[Key, Halves](math.inf, lambda block: _cost(block.nbytes))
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
        """How many blocks fit, with all their layers."""
        sizes = (2 * BLOCK_TOKENS * layout.row_width(window) for window in layout.windows)
        return self._limit // sum(map(_cost, sizes))

    def touch(self, names: Sequence[bytes], layout: CacheLayout) -> None:
        """Marks them as used from last to first, so that a prompt is evicted from its end."""
        for name in reversed(names):
            for window in layout.windows:
                self._blocks.get((name, window))

    def upload(self, context: KVCache, names: Sequence[bytes], window: int, blocks: range) -> None:
        if blocks:
            kept = [self._blocks[names[index], window] for index in blocks]
            context.restore(window, blocks.start * BLOCK_TOKENS, kept)

    def download(
        self, context: KVCache, names: Sequence[bytes], window: int, blocks: range
    ) -> None:
        """Keeps those of the blocks that the context still holds, from the first that is new."""
        held = range(max(blocks.start, -(-context.oldest[window] // BLOCK_TOKENS)), blocks.stop)
        first = next((index for index in held if (names[index], window) not in self), held.stop)
        new, shape = names[first : held.stop], (BLOCK_TOKENS, context.layout.row_width(window))
        size = 2 * shape[0] * shape[1]
        if not 0 < len(new) * _cost(size) <= self._limit:
            return
        self._shrink(self._limit - len(new) * _cost(size))
        # Each block has its own mapping, so that eviction returns it to the system at once.
        pages = (mmap.mmap(-1, size, access=mmap.ACCESS_COPY) for _ in new)
        arrays = [np.frombuffer(each, np.float16).reshape(shape) for each in pages]
        is_finite = context.export(window, first * BLOCK_TOKENS, arrays)
        if is_finite:  # a NaN would spoil later requests
            self._blocks.update(((n, window), each) for n, each in zip(new, arrays, strict=True))

    def _shrink(self, size: int) -> None:
        while self.size > size:
            (name, _), _ = self._blocks.popitem()
            self._evicted(name)
