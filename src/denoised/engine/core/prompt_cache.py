"""A prefix cache: the KV cache of earlier prompts. It needs a causal prefill.

A warm context keeps its last prompt where it is, and host memory keeps copies. A block's name is a
hash of its owner and all tokens up to its end. So prompts share the blocks of a common prefix, and
an edited prompt loses only the blocks from the edit on.
"""

import hashlib
import time
from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from denoised.engine.core.cache_changes import CacheChanges
from denoised.engine.core.host_blocks import HostBlocks
from denoised.engine.messages import CacheChanged
from denoised.runtime.backend import Context
from denoised.runtime.kv_cache import BLOCK_TOKENS, KVCache
from denoised.steps.arrays import Ints, rounded_up

_DOWNLOAD_SHARE, _MOST_SAVED_SECONDS = 0.1, 1.0  # of a busy engine's time
_BLOCKS_AT_ONCE = 8
_SPARE_BLOCKS = 4  # the next turn may part from this prompt a little before its end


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
    def __init__(self, *, reports_changes: bool = False) -> None:
        self._changes = CacheChanges() if reports_changes else None
        self._host = HostBlocks(lambda name: self._dropped([name]))
        self._held: dict[Context, list[bytes]] = {}  # the least recently used first
        self._backlog: deque[tuple[KVCache, int, range]] = deque()
        self._seconds = 0.0  # that downloads may take

    @property
    def size(self) -> int:
        return self._host.size

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def limit_to(self, size: int) -> None:
        self._host.limit_to(size)

    def choose(self, names: list[bytes], free: list[Context]) -> Context:
        """Picks the context that this prompt continues, else an empty one, else the oldest."""
        holding = [each for each in self._held if each in free]
        continued = [c for c in holding if 2 * self._shared(names, c) >= len(self._held[c])]
        if continued:
            return max(continued, key=lambda context: self._shared(names, context))
        return next((each for each in free if each not in holding), None) or holding[0]

    def restore(self, names: list[bytes], context: Context) -> int:
        """Gives the context the longest cached prefix, and returns its length in tokens."""
        if not isinstance(context, KVCache):
            return 0
        shared, windows = self._shared(names, context), context.layout.windows
        if context in self._held and not shared:
            context.clear()
        self.leave(context, stays=False)
        intact = all(context.oldest[w] <= _oldest_seen(shared, w) for w in windows)
        count, on_host = shared * intact, self._longest_on_host(names, windows, shared)
        # For a GPU, uploading a window takes about as long as computing it.
        if on_host > count + context.storage.on_gpus * max(windows) // BLOCK_TOKENS:
            count = on_host
            for window in windows:
                self._host.upload(context, names, window, _needed(count, window, shared))
                context.oldest[window] = _oldest_seen(count, window)
        elif not count:
            context.oldest = dict.fromkeys(windows, 0)
        self._host.touch(names[:count], context.layout)
        if count:
            self._held[context] = names[:count]
        return count * BLOCK_TOKENS

    def keep(self, names: list[bytes], context: Context, prefilled: Ints) -> None:
        """Notes new blocks. Call it after each chunk, before a sliding window overwrites them."""
        if not (isinstance(context, KVCache) and (held := names[: len(prefilled) // BLOCK_TOKENS])):
            return
        if self._changes:
            self._changes.kept(held, prefilled)
        is_new = len(held) > len(self._held.get(context, []))
        self._held[context], layout = held, context.layout
        if not context.storage.on_gpus:  # beside a CPU's prefill, the copy costs next to nothing
            fitting = held[: self._host.capacity(layout)]
            self._host.touch(fitting, layout)
            for window in layout.windows:
                self._host.download(context, held, window, range(len(fitting)))
            self._host.touch(fitting, layout)
        elif is_new and len(held) == len(names) > max(layout.windows) // BLOCK_TOKENS:
            # The sliding layers go first, as the reply will overwrite them.
            for window in reversed(layout.windows):
                first = _needed(max(len(held) - _SPARE_BLOCKS, 0), window, 0).start
                for start in range(first, len(held), _BLOCKS_AT_ONCE):
                    stop = min(start + _BLOCKS_AT_ONCE, len(held))
                    self._backlog.append((context, window, range(start, stop)))

    def leave(self, context: Context, *, stays: bool) -> bool:
        """Returns whether the context still holds a prompt, which it may only if it `stays`."""
        if (names := self._held.pop(context, None)) and stays:
            self._held[context] = names
            return True
        self._dropped(reversed(names or []))
        self._backlog = deque(each for each in self._backlog if each[0] is not context)
        return False

    def earn(self, step_seconds: float) -> None:
        self._seconds = min(self._seconds + _DOWNLOAD_SHARE * step_seconds, _MOST_SAVED_SECONDS)

    def spend(self) -> None:
        """Downloads a little, if the steps have earned the time."""
        if self._backlog and self._seconds > 0:
            began = time.monotonic()
            self.download_some()
            self._seconds -= time.monotonic() - began

    def download_some(self) -> None:
        if self._backlog:
            context, window, blocks = self._backlog.popleft()
            self._host.download(context, self._held[context], window, blocks)
            if not (self._backlog and self._backlog[0][0] is context):
                self._host.touch(self._held[context], context.layout)

    def take_changes(self) -> CacheChanged | None:
        return self._changes.take(self._missing) if self._changes else None

    def _dropped(self, names: Iterable[bytes]) -> None:
        if self._changes:
            self._changes.dropped(names)

    def _missing(self, names: Iterable[bytes]) -> list[bytes]:
        held = {name for each in self._held.values() for name in each}
        return [name for name in names if name not in held and (name, 0) not in self._host]

    def _shared(self, names: list[bytes], context: Context) -> int:
        pairs = zip(names, self._held.get(context, []), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def _longest_on_host(self, names: list[bytes], windows: list[int], shared: int) -> int:
        longest, last_missing = 0, dict.fromkeys(windows, -1)
        for index, name in enumerate(names):
            last_missing |= {w: index for w in windows if (name, w) not in self._host}
            if last_missing.get(0, -1) >= shared:
                break
            if all(last_missing[w] < _needed(index + 1, w, shared).start for w in windows):
                longest = index + 1
        return longest


def _oldest_seen(blocks: int, window: int) -> int:
    """The first position that the token after these blocks attends to."""
    return max(blocks * BLOCK_TOKENS - window + 1, 0) if window else 0


def _needed(blocks: int, window: int, shared: int) -> range:
    """The blocks to upload for a prefix, to a context that has `shared` in its global layers."""
    first = _oldest_seen(blocks, window) // BLOCK_TOKENS if window else min(shared, blocks)
    return range(first, blocks)
