"""Compiles grammars in a process that can be killed: a thread could hang, or crash the server."""

import asyncio
import hashlib
import pickle
import signal
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cachetools import LRUCache

from denoised import system
from denoised.chat.syntax import Syntax
from denoised.errors import CompilerLost, InvalidRequest, LimitExceeded, QueueFull
from denoised.footprint import MIB
from denoised.grammar.constraints import BEGUN, Constraints, Grammar

_AT_ONCE, _MOST_WAITING = 2, 64
_CACHE_BYTES = 16 * MIB
_ENTRY_BYTES = 256
# How a schema ends a worker: an exception, or a stack overflow or an abort, on POSIX and Windows.
_CRASHES = {1, -signal.SIGSEGV, -signal.SIGABRT, 0xC00000FD, 0xC0000409}
_CRASHES |= {-signal.SIGBUS, -signal.SIGILL} if sys.platform == "darwin" else set()


class Compiler:
    def __init__(
        self, syntax: Syntax, tokens: Collection[str], most_bytes: int, most_seconds: float
    ) -> None:
        self._model = syntax, [marker for marker in syntax.markers if marker in tokens]
        self._most_bytes = most_bytes
        self._most_seconds = most_seconds
        self._workers = ThreadPoolExecutor(_AT_ONCE)
        self._running: dict[bytes, asyncio.Future[bytes]] = {}
        self._cache = LRUCache[bytes, bytes](_CACHE_BYTES, lambda each: len(each) + _ENTRY_BYTES)

    async def compile(self, constraints: Constraints) -> Grammar:
        param = constraints.answer.param if constraints.answer else "tools"
        job, key = await asyncio.to_thread(self._job, constraints, param)
        written = self._cache.get(key) or await self._shared(job, key, param)
        with suppress(ValueError):  # it is larger than the whole cache
            self._cache[key] = written
        result: Grammar | InvalidRequest = pickle.loads(written)
        if isinstance(result, InvalidRequest):
            raise result
        return result

    def _job(self, constraints: Constraints, param: str) -> tuple[bytes, bytes]:
        written = repr(constraints).encode()
        if len(written) > self._most_bytes:
            raise LimitExceeded(
                f"{param}: {len(written)} bytes of schemas are above the limit of "
                f"{self._most_bytes} (--max-schema-kb)",
                param=param,
                numbers={"amount": len(written), "limit": self._most_bytes},
            )
        return pickle.dumps((constraints, *self._model)), hashlib.sha256(written).digest()

    async def _shared(self, job: bytes, key: bytes, param: str) -> bytes:
        """Compiles a job. Concurrent requests with the same schema share one process."""
        if key not in self._running:
            if len(self._running) >= _MOST_WAITING:
                message = "too many new schemas wait to be compiled; try again soon"
                raise QueueFull(message, retry_after=2)
            loop = asyncio.get_running_loop()
            self._running[key] = loop.run_in_executor(self._workers, self._run, job, param)
            self._running[key].add_done_callback(lambda _: self._running.pop(key).exception())
        return await asyncio.shield(self._running[key])

    def _run(self, job: bytes, param: str) -> bytes:
        command = [sys.executable, "-P", "-m", "denoised.grammar.composing"]
        try:
            return subprocess.run(
                command, input=job, capture_output=True, check=True, timeout=self._most_seconds
            ).stdout.removeprefix(BEGUN)
        except subprocess.TimeoutExpired:
            message = f"{param}: compiling it took over {self._most_seconds:g} s (--schema-timeout)"
            raise LimitExceeded(message, param=param) from None
        except OSError as error:
            raise _lost(f"could not start ({system.reason(error)})") from None
        except subprocess.CalledProcessError as error:
            if not error.stdout:
                raise _lost(f"could not start (status {error.returncode})") from None
            if error.returncode not in _CRASHES:
                raise _lost(f"was ended from outside (status {error.returncode})") from None
            message = f"{param}: it cannot be compiled; make it smaller or less deeply nested"
            raise InvalidRequest(message, param=param) from None


def _lost(what: str) -> CompilerLost:
    return CompilerLost(f"the process that compiles schemas {what}; try again", retry_after=1)
