"""A prefix cache: the KV cache of earlier prompts. It needs a causal prefill.

A warm context keeps its last prompt where it is, and host memory keeps copies of the blocks. A
prompt is restored from its own context, from any other context, or from the host.
"""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from denoised.engine.core.cache_changes import CacheChanges
from denoised.engine.core.cache_key import CacheKey
from denoised.engine.core.host_blocks import SPARE_BLOCKS, HostBlocks
from denoised.engine.messages import CacheChanged
from denoised.runtime.backend import Context
from denoised.runtime.kv_cache import BLOCK_TOKENS, KVCache
from denoised.steps.arrays import Ints
from denoised.steps.segment import Segment

_COPYING_SHARE = 0.1  # of a busy engine's time
_LONGEST_COPYING_SECONDS = 1.0  # in a row, however long the engine went without copying
_BLOCKS_AT_ONCE = 8
_GLOBAL = 0  # the window of the layers that see the whole sequence


@dataclass(frozen=True, kw_only=True)
class _Copy:
    """Blocks that wait to be copied from a GPU to the host."""

    context: KVCache
    window: int
    blocks: range


class PromptCache:
    def __init__(self, *, reports_changes: bool = False) -> None:
        self._changes = CacheChanges() if reports_changes else None
        self._host = HostBlocks(lambda name: self._note_dropped([name]))
        self._held: dict[Context, list[bytes]] = {}  # the least recently used first
        self._private: set[Context] = set()  # of those, the ones that must not outlive their job
        self._backlog: deque[_Copy] = deque()
        self._copying_seconds = 0.0  # that copies may take now

    @property
    def size(self) -> int:
        return self._host.size

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def limit_to(self, size: int) -> None:
        self._host.limit_to(size)

    def choose(self, key: CacheKey, free: list[Context]) -> Context:
        """Picks the context that this prompt continues, else an empty one, else the oldest."""
        holding = [context for context in self._held if context in free]
        continued = [
            context
            for context in holding
            if 2 * self._shared(key, context) >= len(self._held[context])
        ]
        if continued:
            return max(continued, key=lambda context: self._shared(key, context))
        empty = [context for context in free if context not in holding]
        return (empty or holding)[0]

    def restore(self, key: CacheKey, context: Context) -> int:
        """Gives the context the longest cached prefix, and returns its length in tokens."""
        if not isinstance(context, KVCache):
            return 0
        windows = context.layout.windows
        shared = self._shared(key, context)
        blocks = self._intact(key, context)
        if shared < len(self._held.get(context, [])):
            self.finish_copies(context)
        if context in self._held and not shared:
            context.clear()
        self.leave(context, stays=False)
        others = [other for other in self._held if isinstance(other, KVCache)]
        source = max(others, key=lambda other: self._intact(key, other), default=None)
        if source and self._intact(key, source) > blocks:
            blocks = shared = self._intact(key, source)
            context.copy_from(source, blocks * BLOCK_TOKENS)
        on_host = self._longest_on_host(key, windows, shared)
        # For a GPU, uploading a window takes about as long as computing it.
        least_gain = max(windows) // BLOCK_TOKENS if context.storage.on_gpus else 0
        if on_host > blocks + least_gain:
            blocks = on_host
            for window in windows:
                self._host.upload(context, key.names, window, _needed(blocks, window, shared))
                context.oldest[window] = _oldest_seen(blocks, window)
        elif not blocks:
            context.oldest = dict.fromkeys(windows, 0)
        self._host.touch(key.names[:blocks], context.layout)
        if blocks:
            self._hold(key, context, key.names[:blocks])
            if context.storage.on_gpus and blocks == len(key.names) and not key.is_private:
                self._copy_later(context, blocks)  # no prefill follows, which would ask for it
        return key.prefilled_by(blocks)

    def keep(self, key: CacheKey, context: Context, prefilled: Ints) -> None:
        """Notes new blocks. Call it after each chunk, before a sliding window overwrites them."""
        names = key.names[: len(prefilled) // BLOCK_TOKENS]
        if not names or not isinstance(context, KVCache):
            return
        has_grown = len(names) > len(self._held.get(context, []))
        self._hold(key, context, names)
        if key.is_private:
            return
        if self._changes:
            self._changes.kept(names, prefilled)
        if not context.storage.on_gpus:  # beside a CPU's prefill, the copy costs next to nothing
            self._copy_now(context, names)
        elif has_grown and len(names) == len(key.names):
            self._copy_later(context, len(names))

    def leave(self, context: Context, *, stays: bool) -> bool:
        """Returns whether the context still holds a prompt, which it may only if it `stays`."""
        names = self._held.pop(context, [])
        is_private = context in self._private
        self._private.discard(context)
        if names and stays and not is_private:
            self._held[context] = names
            return True
        self._note_dropped(reversed(names))
        self._backlog = deque(copy for copy in self._backlog if copy.context is not context)
        return False

    def move(self, old: KVCache, new: KVCache) -> None:
        """Notes that a job's prompt is about to be copied to another context."""
        self.finish_copies(old)
        self.finish_copies(new)
        if new in self._held:
            new.clear()
        self.leave(new, stays=False)
        if old in self._held:
            self._held[new] = self._held[old]
        if old in self._private:
            self._private.add(new)

    def save_from(self, context: Context, segment: Segment) -> None:
        """Makes the copies of sliding layers that would come too late after this segment."""
        for copy in list(self._backlog):
            if copy.context is context and copy.window:
                overwritten = segment.kv_length - copy.context.storage.length(copy.window)
                if overwritten > copy.blocks.start * BLOCK_TOKENS:
                    self._run(copy)

    def finish_copies(self, context: Context) -> None:
        """Makes all copies from a context, before it is freed or reused."""
        for copy in list(self._backlog):
            if copy.context is context:
                self._run(copy)

    def count_step(self, seconds: float) -> None:
        """Lets copies take their share of the time that a step took."""
        allowed = self._copying_seconds + _COPYING_SHARE * seconds
        self._copying_seconds = min(allowed, _LONGEST_COPYING_SECONDS)

    def copy_if_due(self) -> None:
        """Copies some KV blocks to the host, in at most a tenth of the engine's time."""
        if self._backlog and self._copying_seconds > 0:
            began = time.monotonic()
            self.copy_some()
            self._copying_seconds -= time.monotonic() - began

    def copy_some(self) -> None:
        if self._backlog:
            self._run(self._backlog[0])

    def take_changes(self) -> CacheChanged | None:
        return self._changes.take(self._missing) if self._changes else None

    def _hold(self, key: CacheKey, context: Context, names: list[bytes]) -> None:
        self._held[context] = names
        if key.is_private:
            self._private.add(context)

    def _run(self, copy: _Copy) -> None:
        self._backlog.remove(copy)
        names = self._held[copy.context]
        self._host.copy_from(copy.context, names, copy.window, copy.blocks)
        if not any(other.context is copy.context for other in self._backlog):
            self._host.touch(names, copy.context.layout)

    def _copy_now(self, context: KVCache, names: list[bytes]) -> None:
        layout = context.layout
        fitting = names[: self._host.capacity(layout)]
        self._host.touch(fitting, layout)  # so that the new blocks do not evict the earlier ones
        for window in layout.windows:
            self._host.copy_from(context, names, window, range(len(fitting)))
        self._host.touch(fitting, layout)

    def _copy_later(self, context: KVCache, blocks: int) -> None:
        windows = context.layout.windows
        if blocks <= max(windows) // BLOCK_TOKENS:
            return  # an upload would gain nothing
        for window in reversed(windows):  # the sliding layers first, as the reply overwrites them
            first = _needed(max(blocks - SPARE_BLOCKS, 0), window, shared=0).start
            for start in range(first, blocks, _BLOCKS_AT_ONCE):
                part = range(start, min(start + _BLOCKS_AT_ONCE, blocks))
                self._backlog.append(_Copy(context=context, window=window, blocks=part))

    def _note_dropped(self, names: Iterable[bytes]) -> None:
        if self._changes:
            self._changes.dropped(names)

    def _missing(self, names: Iterable[bytes]) -> list[bytes]:
        held = {name for context_names in self._held.values() for name in context_names}
        return [name for name in names if name not in held and (name, _GLOBAL) not in self._host]

    def _shared(self, key: CacheKey, context: Context) -> int:
        return key.shared_with(self._held.get(context, []))

    def _intact(self, key: CacheKey, context: KVCache) -> int:
        """Returns the shared blocks, or 0 if a sliding layer has lost their end."""
        blocks = self._shared(key, context)
        oldest = context.oldest.items()
        return (
            blocks if all(first <= _oldest_seen(blocks, window) for window, first in oldest) else 0
        )

    def _longest_on_host(self, key: CacheKey, windows: list[int], shared: int) -> int:
        """Returns the most blocks for which the host has all that must be uploaded."""
        longest = 0
        last_missing = dict.fromkeys(windows, -1)
        for index, name in enumerate(key.names):
            for window in windows:
                if (name, window) not in self._host:
                    last_missing[window] = index
            if last_missing.get(_GLOBAL, -1) >= shared:
                break
            blocks = index + 1
            has_all = all(
                last_missing[window] < _needed(blocks, window, shared).start for window in windows
            )
            if has_all and key.may_resume_after(blocks):
                longest = blocks
        return longest


def _oldest_seen(blocks: int, window: int) -> int:
    """Returns the first position that the token after these blocks attends to."""
    return max(blocks * BLOCK_TOKENS - window + 1, 0) if window else 0


def _needed(blocks: int, window: int, shared: int) -> range:
    """Returns the blocks to upload for a prefix. The global layers hold `shared` already."""
    first = _oldest_seen(blocks, window) // BLOCK_TOKENS if window else min(shared, blocks)
    return range(first, blocks)
