"""Follows which blocks the prompt cache has, in any context or on the host."""

from collections.abc import Callable, Iterable
from itertools import groupby

from denoised.engine.messages import CacheChanged, StoredBlocks
from denoised.runtime.kv_cache import BLOCK_TOKENS
from denoised.steps.arrays import Ints


class CacheChanges:
    def __init__(self) -> None:
        self._announced: set[bytes] = set()
        self._stored: list[StoredBlocks] = []
        self._dropped: dict[bytes, None] = {}  # from one place, though another may still have them

    def kept(self, names: list[bytes], prompt: Ints) -> None:
        for is_announced, run in groupby(range(len(names)), lambda i: names[i] in self._announced):
            if is_announced:
                continue
            indices = list(run)
            first = indices[0]
            end = indices[-1] + 1
            blocks = StoredBlocks(
                names=names[first:end],
                parent=names[first - 1] if first else None,
                tokens=prompt[first * BLOCK_TOKENS : end * BLOCK_TOKENS],
            )
            self._stored.append(blocks)
        self._announced.update(names)

    def dropped(self, names: Iterable[bytes]) -> None:
        self._dropped.update(dict.fromkeys(names))

    def take(self, missing: Callable[[Iterable[bytes]], list[bytes]]) -> CacheChanged | None:
        """`missing` returns those of the names that the cache has nowhere."""
        gone = missing(self._dropped) if self._dropped else []
        stored = self._stored
        removed = [name for name in gone if name in self._announced]
        self._announced.difference_update(removed)
        self._stored = []
        self._dropped = {}
        return CacheChanged(stored, removed) if stored or removed else None
