"""A prefix cache: the KV cache of earlier prompts, in host memory. It needs a causal prefill.

A block's name is a hash of its owner and all tokens up to its end. So prompts share the blocks of
a common prefix, and an edited prompt loses only the blocks from the edit on.
"""

import hashlib
import math
import mmap
from itertools import takewhile

import numpy as np
from cachetools import LRUCache

from denoised.footprint import rounded_up
from denoised.runtime.kv_cache import Halves, KVCache
from denoised.steps import Ints

BLOCK_TOKENS = 16
_BLOCK_OVERHEAD = 1024  # bytes for a block's name and the Python objects that hold it


def block_names(owner: str, tokens: Ints, causal_block: int = 1) -> list[bytes]:
    """Returns a hash for each full block, which covers every token that the block attends to."""
    running, names, hashed = hashlib.sha256(repr((owner, causal_block)).encode()), [], 0
    for end in range(BLOCK_TOKENS, len(tokens) // causal_block * causal_block + 1, BLOCK_TOKENS):
        seen = rounded_up(end, causal_block)
        running.update(tokens[hashed:seen].tobytes() + b"|")
        names.append(running.digest())
        hashed = seen
    return names


class PromptCache:
    def __init__(self) -> None:
        self._blocks = LRUCache[bytes, Halves](math.inf)  # `_shrink` bounds it
        self._block_bytes = 0
        self._limit = 0

    @property
    def size(self) -> int:
        return len(self._blocks) * self._block_bytes

    def limit_to(self, size: int) -> None:
        self._limit = size
        self._shrink(size)

    def restore(self, names: list[bytes], context: KVCache) -> int:
        """Copies the longest cached prefix into the context, and returns its length in tokens."""
        if blocks := self._touch(names):
            context.restore(blocks)
        return len(blocks) * BLOCK_TOKENS

    def keep(self, names: list[bytes], context: KVCache, prefilled: int) -> None:
        """Caches new blocks. Call it after each chunk, before a sliding window overwrites them."""
        shape = BLOCK_TOKENS, context.row_width
        size = 2 * shape[0] * shape[1]
        self._block_bytes = rounded_up(size, mmap.PAGESIZE) + _BLOCK_OVERHEAD
        names = names[: min(prefilled // BLOCK_TOKENS, self._limit // self._block_bytes)]
        kept = len(self._touch(names))
        if not (new := names[kept:]):
            return
        self._shrink(self._limit - len(new) * self._block_bytes)
        # Each block has its own mapping, so that eviction returns it to the system at once.
        pages = (mmap.mmap(-1, size, access=mmap.ACCESS_COPY) for _ in new)
        blocks = [np.frombuffer(each, np.float16).reshape(shape) for each in pages]
        exported = context.export(kept * BLOCK_TOKENS, prefilled, blocks)
        # A cached NaN would spoil later requests too.
        if exported and all(np.isfinite(block[-1]).all() for block in blocks):
            self._blocks.update(zip(new, blocks, strict=True))
            self._touch(names)

    def _touch(self, names: list[bytes]) -> list[Halves]:
        """Returns the blocks of the longest cached prefix, and marks them as recently used."""
        cached = list(takewhile(lambda name: name in self._blocks, names))
        # Read them last to first, so that a prompt is evicted from its end.
        return [self._blocks[name] for name in reversed(cached)][::-1]

    def _shrink(self, size: int) -> None:
        while self.size > size:
            self._blocks.popitem()
