"""Compiles each new grammar in a process of its own, and keeps the results."""

import asyncio
import hashlib
import pickle
import signal
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cachetools import LRUCache

from denoised.chat.syntax import Syntax
from denoised.errors import InvalidRequest, LimitExceeded, QueueFull
from denoised.grammar.children import killed_after, lost, start_child
from denoised.grammar.constraints import Constraints, Grammar
from denoised.host.footprint import MIB

_AT_ONCE = 2
_MOST_WAITING = 64
_CACHE_BYTES = 16 * MIB
_ENTRY_BYTES = 256
# How a schema ends a worker: an exception, or a stack overflow or an abort, on POSIX and Windows.
_CRASHES = {1, -signal.SIGSEGV, -signal.SIGABRT, 0xC00000FD, 0xC0000409}
if sys.platform == "darwin":
    _CRASHES |= {-signal.SIGBUS, -signal.SIGILL}


def _entry_bytes(pickled: bytes) -> int:
    return len(pickled) + _ENTRY_BYTES


class Compiler:
    def __init__(
        self, syntax: Syntax, tokens: Collection[str], most_bytes: int, most_seconds: float
    ) -> None:
        self._syntax = syntax
        self._tokens = [marker for marker in syntax.markers if marker in tokens]
        self._most_bytes = most_bytes
        self._most_seconds = most_seconds
        self._workers = ThreadPoolExecutor(_AT_ONCE)
        self._running: dict[bytes, asyncio.Future[bytes]] = {}
        self._cache = LRUCache[bytes, bytes](_CACHE_BYTES, _entry_bytes)

    async def compile(self, constraints: Constraints) -> Grammar:
        param = constraints.param
        job, key = await asyncio.to_thread(self._job, constraints, param)
        written = self._cache.get(key) or await self._shared(job, key, param)
        with suppress(ValueError):  # it is larger than the whole cache
            self._cache[key] = written
        result: Grammar | InvalidRequest = pickle.loads(written)
        if isinstance(result, InvalidRequest):
            raise result
        return result

    def _job(self, constraints: Constraints, param: str) -> tuple[bytes, bytes]:
        """Returns the child's input, and its key in the cache."""
        written = repr(constraints).encode()
        if len(written) > self._most_bytes:
            raise LimitExceeded(
                f"{param}: {len(written)} bytes of schemas are above the limit of "
                f"{self._most_bytes} (--max-schema-kb)",
                param=param,
                numbers={"amount": len(written), "limit": self._most_bytes},
            )
        job = pickle.dumps((constraints, self._syntax, self._tokens))
        return job, hashlib.sha256(written).digest()

    async def _shared(self, job: bytes, key: bytes, param: str) -> bytes:
        """Compiles a job. Concurrent requests with the same schema share one process."""
        if key not in self._running:
            if len(self._running) >= _MOST_WAITING:
                message = "too many new schemas wait to be compiled; try again soon"
                raise QueueFull(message, retry_after=2)
            loop = asyncio.get_running_loop()
            self._running[key] = loop.run_in_executor(self._workers, self._run, job, param)
            self._running[key].add_done_callback(lambda _: self._forget(key))
        return await asyncio.shield(self._running[key])

    def _forget(self, key: bytes) -> None:
        finished = self._running.pop(key)
        finished.exception()  # or asyncio logs the failure of a job whose requests have all left

    def _run(self, job: bytes, param: str) -> bytes:
        child = start_child("composing")
        with killed_after(child, self._most_seconds) as timed_out:
            written, _ = child.communicate(job)
        if not child.returncode:
            return written
        if timed_out.is_set():
            message = f"{param}: compiling it took over {self._most_seconds:g} s (--schema-timeout)"
            raise LimitExceeded(message, param=param)
        if child.returncode not in _CRASHES:
            raise lost(f"was ended from outside (status {child.returncode})")
        message = f"{param}: it cannot be compiled; make it smaller or less deeply nested"
        raise InvalidRequest(message, param=param)
