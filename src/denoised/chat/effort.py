"""Lets work on text be stopped. A thread cannot be killed, so the work calls `checkpoint`."""

import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

# A call into C holds the GIL until it returns, so none is given more characters than this.
CHUNK_LENGTH = 16 << 10


class Stopped(BaseException):
    """Ends a job. As an `Exception`, this would be taken for a template's own failure."""


class Allowance:
    """The CPU time that one job may take. Waiting does not count, so load fails no job."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._ends = 0.0  # on the thread's CPU clock
        self._next_look = 0.0  # on the monotonic clock

    def run(self, job: Callable[[], Result]) -> Result:
        self._ends = time.thread_time() + self._seconds
        token = _current.set(self)
        try:
            return job()
        finally:
            _current.reset(token)

    def withdraw(self) -> None:
        """Stops the job at its next checkpoint. Any thread may call this."""
        self._seconds = 0

    def check(self) -> None:
        if not self._seconds:
            raise Stopped
        # The thread's CPU clock is slow to read, so we read it only when it may have run out.
        now = time.monotonic()
        if now < self._next_look:
            return
        left = self._ends - time.thread_time()
        if left <= 0:
            raise Stopped
        self._next_look = now + left


_current: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def checkpoint() -> None:
    if allowance := _current.get():
        allowance.check()


def text_chunks(*texts: str) -> Iterator[str]:
    """Yields the texts in short chunks, with a checkpoint before each."""
    for text in texts:
        for start in range(0, len(text), CHUNK_LENGTH):
            checkpoint()
            yield text[start : start + CHUNK_LENGTH]
