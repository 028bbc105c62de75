"""Exchanges messages with one engine process from asyncio."""

import asyncio
import os
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import psutil
import structlog

from denoised.engine.client.launch import launch
from denoised.engine.messages import FromEngine, Logged, ToEngine
from denoised.errors import EngineLost
from denoised.runtime.backend import Backend

log = structlog.get_logger()

_ONE_MESSAGE_SECONDS = 0.5  # lines of stderr that come this close together are one message


class Child:
    """The engine's process. Threads read and write its pipe, which blocks during a step."""

    def __init__(self, plan: Callable[[], Backend], longest: int) -> None:
        launched = launch()
        self._process = launched.process
        self._pipe = launched.pipe
        self._stderr = launched.stderr
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[FromEngine | EngineLost] = asyncio.Queue()
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()  # None ends the writer
        self._outbox.put((plan, longest))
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
        """Returns the engine's resident and read bytes, which change as long as it loads.

        CPU time would not show progress, as a hung driver may spin.
        """
        try:
            engine = psutil.Process(self._process.pid)
            resident = engine.memory_info().rss
            if not hasattr(engine, "io_counters"):  # macOS and some kernels have none
                return resident, 0
            return resident, engine.io_counters().read_bytes
        except psutil.Error:
            return None

    async def stop(self) -> None:
        self._process.kill()  # the engine holds nothing that must be saved
        await self._ended.wait()

    def _read(self) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            self._read_until_closed()
            self._process.join()
            self._outbox.put(None)
            lost = EngineLost(f"the engine {self._exit_reason()}")
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, lost)
            self._loop.call_soon_threadsafe(self._ended.set)

    def _read_until_closed(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = self._pipe.recv()
                if isinstance(message, Logged):
                    getattr(log, message.level)(message.text)
                else:
                    self._loop.call_soon_threadsafe(self._inbox.put_nowait, message)

    def _write(self) -> None:
        for message in iter(self._outbox.get, None):
            with suppress(OSError):  # the reading thread reports that the engine has ended
                self._pipe.send(message)
        self._pipe.close()

    def _relay_stderr(self) -> None:
        with self._stderr, self._stderr.makefile(errors="replace") as lines:
            for line in lines:
                self._last_lines.append((time.monotonic(), " ".join(line.split())))
                # Not sys.stderr: if nobody reads it, we would block while holding its lock.
                with suppress(OSError):
                    os.write(2, line.encode())

    def _exit_reason(self) -> str:
        code = self._process.exitcode or 0
        if code >= 0:
            return f"exited with {code}"
        ended = f"was ended by {signal.Signals(-code).name}"
        if code != -signal.SIGABRT:
            return ended
        # ggml and the C++ runtime say why they abort, and only on stderr.
        message = self._last_message()
        return f"{ended} ({message})" if message else ended

    def _last_message(self) -> str:
        """Joins the last lines of the engine's stderr, without repeats."""
        self._relay.join(timeout=1)
        lines = list(self._last_lines)
        if not lines:
            return ""
        last_time, _ = lines[-1]
        recent = [line for written, line in lines if last_time - written < _ONE_MESSAGE_SECONDS]
        return " ".join(dict.fromkeys(recent))
