"""The threads that parse, render and tokenise, so that the event loop never does."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from denoised.chat.effort import Allowance, Stopped
from denoised.errors import LimitExceeded
from denoised.settings import Settings

Result = TypeVar("Result")

_USUAL_THREADS = 4
_SHORT_SECONDS = 0.25
_SWITCH_SECONDS = 0.001


class Workers:
    """Long work has one thread to itself, so that ordinary requests never wait behind it."""

    def __init__(self, settings: Settings) -> None:
        self._limit = settings.prompt_timeout
        threads = settings.http_worker_threads or _USUAL_THREADS
        self._usual = _Lane(threads, min(_SHORT_SECONDS, self._limit))
        self._long = _Lane(1, self._limit)
        # Beside a busy thread, the loop waits this long for the GIL after each system call.
        sys.setswitchinterval(_SWITCH_SECONDS)

    async def run(self, job: Callable[[], Result], param: str, *, large: bool = False) -> Result:
        """A job that has checkpoints may be started twice. Cancelling this stops it."""
        for lane in [self._long] if large else [self._usual, self._long]:
            try:
                return await lane.run(job)
            except Stopped:
                continue
        raise LimitExceeded(
            f"{param}: rendering and tokenising took over {self._limit:g} s (--prompt-timeout)",
            param=param,
        )


class _Lane:
    def __init__(self, threads: int, seconds: float) -> None:
        self._threads = ThreadPoolExecutor(threads)
        # Jobs wait here: the executor's queue would keep a cancelled one, and its body.
        self._free = asyncio.Semaphore(threads)
        self._seconds = seconds

    async def run(self, job: Callable[[], Result]) -> Result:
        async with self._free:
            allowance = Allowance(self._seconds)
            running = asyncio.get_running_loop().run_in_executor(self._threads, allowance.run, job)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                allowance.withdraw()
                # Until the job has ended, its thread and its memory are not free.
                await asyncio.gather(running, return_exceptions=True)
                raise
