"""Starts one engine process, and exchanges messages with it from asyncio."""

import asyncio
import multiprocessing
import os
import queue
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import psutil
import structlog

from denoised.engine.core import process
from denoised.engine.messages import FromEngine, Logged, ToEngine
from denoised.errors import EngineLost
from denoised.host import system
from denoised.runtime.backend import Backend

log = structlog.get_logger()

_ONE_MESSAGE_SECONDS = 0.5


class Child:
    """The engine's process. Threads read and write its pipe, which blocks during a step."""

    def __init__(self, plan: Callable[[], Backend], longest: int) -> None:
        # Without this, glibc would keep freed contexts of up to 32 MiB, which we count as released.
        os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(1 << 20))
        spawning = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawning.Pipe()
        self._stderr, their_stderr = socket.socketpair()
        self._process = spawning.Process(
            target=process.main, args=(theirs, their_stderr, plan, longest), name="denoised-engine"
        )
        with system.signals_held():
            self._process.start()
        theirs.close()
        their_stderr.close()
        self.pid = self._process.pid
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[FromEngine | EngineLost] = asyncio.Queue()
        self._outbox: queue.SimpleQueue[ToEngine | None] = queue.SimpleQueue()
        self._ended = asyncio.Event()
        self._last_lines: deque[tuple[float, str]] = deque(maxlen=4)
        self._relay = threading.Thread(target=self._relay_stderr, daemon=True)
        self._relay.start()
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, message: ToEngine) -> None:
        self._outbox.put(message)

    async def receive(self) -> FromEngine:
        message = await self._inbox.get()
        if isinstance(message, EngineLost):
            raise message
        return message

    def progress(self) -> tuple[int, int] | None:
        """Figures that move while it loads. CPU time is not one, as a hung driver may spin."""
        try:
            engine = psutil.Process(self.pid)
            counters = getattr(engine, "io_counters", None)  # macOS and some kernels have none
            return engine.memory_info().rss, counters().read_bytes if counters else 0
        except psutil.Error:
            return None

    async def stop(self) -> None:
        self._process.kill()  # it holds nothing that must be saved
        await self._ended.wait()

    def _read(self) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            with suppress(EOFError, OSError):
                while True:
                    message = self._pipe.recv()
                    if isinstance(message, Logged):
                        getattr(log, message.level)(message.text)
                    else:
                        self._loop.call_soon_threadsafe(self._inbox.put_nowait, message)
            self._process.join()
            self._outbox.put(None)
            lost = EngineLost(f"the engine {self._exit_reason()}")
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, lost)
            self._loop.call_soon_threadsafe(self._ended.set)

    def _write(self) -> None:
        while (message := self._outbox.get()) is not None:
            with suppress(OSError):  # the reader reports the end
                self._pipe.send(message)
        self._pipe.close()

    def _relay_stderr(self) -> None:
        with self._stderr, self._stderr.makefile(errors="replace") as lines:
            for line in lines:
                self._last_lines.append((time.monotonic(), " ".join(line.split())))
                with suppress(OSError):
                    os.write(2, line.encode())  # a stuck reader must not hold sys.stderr's lock

    def _exit_reason(self) -> str:
        code = self._process.exitcode or 0
        if code >= 0:
            return f"exited with {code}"
        ended = f"was ended by {signal.Signals(-code).name}"
        if code != -signal.SIGABRT:
            return ended
        # ggml and the C++ runtime say why they abort, and only on stderr.
        self._relay.join(timeout=1)
        lines = list(self._last_lines)
        recent = [line for at, line in lines if lines[-1][0] - at < _ONE_MESSAGE_SECONDS]
        return f"{ended} ({' '.join(dict.fromkeys(recent))})" if recent else ended
