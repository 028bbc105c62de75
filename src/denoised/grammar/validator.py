"""Validates finished answers in child processes, which are kept: a start would delay a reply."""

import asyncio
import pickle
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from denoised.errors import InvalidAnswer, LimitExceeded
from denoised.grammar.children import Child, killed_after, lost, start_child
from denoised.grammar.constraints import Constraint

_AT_ONCE = 4
# Replies of a batch often end together, and a busy child is usually back long before a new one.
_PATIENCE_SECONDS = 0.05


class Validator:
    def __init__(self, most_seconds: float) -> None:
        self._most_seconds = most_seconds
        self._workers = ThreadPoolExecutor(_AT_ONCE)
        self._idle: queue.Queue[Child] = queue.Queue(maxsize=1)  # a child exits with the server

    async def check(self, constraint: Constraint, text: str) -> None:
        """Raises an error that names the keyword, unless the text is valid under the schema."""
        loop = asyncio.get_running_loop()
        param = constraint.param
        breach = await loop.run_in_executor(self._workers, self._ask, constraint, text)
        if breach:
            keyword, detail = breach
            raise InvalidAnswer(
                f"{param}: what the model wrote breaks the schema's `{keyword}`, which could not "
                "be enforced while it wrote",
                param=param,
                detail=detail,
            )

    def _ask(self, constraint: Constraint, text: str) -> tuple[str, str] | None:
        child = self._take_child()
        assert child.stdin and child.stdout
        with (
            killed_after(child, self._most_seconds) as timed_out,
            suppress(OSError, EOFError, pickle.UnpicklingError),
        ):
            pickle.dump((constraint.value, text), child.stdin)
            child.stdin.flush()
            breach: tuple[str, str] | None = pickle.load(child.stdout)
            self._put_back(child)
            return breach
        _end(child)
        if timed_out.is_set():
            limit = f"{self._most_seconds:g} s (--schema-timeout)"
            message = f"{constraint.param}: validating the answer took over {limit}"
            raise LimitExceeded(message, param=constraint.param)
        raise lost(f"ended (status {child.returncode})")

    def _take_child(self) -> Child:
        with suppress(queue.Empty):
            child = self._idle.get(timeout=_PATIENCE_SECONDS)
            if child.poll() is None:
                return child
            _end(child)
        return start_child("validating")

    def _put_back(self, child: Child) -> None:
        try:
            self._idle.put_nowait(child)
        except queue.Full:
            _end(child)


def _end(child: Child) -> None:
    with suppress(OSError), child:  # closing a pipe fails if it still holds a job
        child.kill()
