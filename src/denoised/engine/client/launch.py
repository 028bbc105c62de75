"""Starts the engine's process. This module's imports are light, so that it can do so early."""

import importlib
import multiprocessing
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from denoised.host import system


@dataclass(frozen=True, kw_only=True)
class Launched:
    """A process that becomes an engine once it is sent the arguments of `process.main`."""

    process: BaseProcess
    pipe: Connection
    stderr: socket.socket


_early: list[Launched] = []  # at most one


def launch() -> Launched:
    """Returns the process that was started early, or else a new one."""
    if _early:
        return _early.pop()
    return _start("spawn")


@contextmanager
def launched_early(start_method: str = "spawn") -> Iterator[None]:
    """Starts the first engine's process now, so that it does its imports while we do ours."""
    if not _early:
        with suppress(OSError):  # `launch` tries again, and its caller reports the error
            _early.append(_start(start_method))
    try:
        yield
    finally:
        if _early:
            unused = _early.pop()
            unused.process.kill()
            unused.process.join()
            unused.pipe.close()
            unused.stderr.close()


def _start(start_method: str) -> Launched:
    # Without this, glibc would keep freed contexts of up to 32 MiB, which we count as released.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(1 << 20))
    context: Any = multiprocessing.get_context(start_method)
    pipe, their_pipe = context.Pipe()
    stderr, their_stderr = socket.socketpair()
    process = context.Process(
        target=_become_engine, args=(their_pipe, their_stderr), name="denoised-engine"
    )
    with their_pipe, their_stderr, system.signals_held():
        process.start()
    return Launched(process=process, pipe=pipe, stderr=stderr)


def _become_engine(pipe: Connection, stderr: socket.socket) -> None:
    system.leave_signals_to_parent()
    from denoised.engine.core import process

    # Unpickling the arguments would import this, but only after the wait.
    importlib.import_module("denoised.models.loading")
    parent = multiprocessing.parent_process()
    assert parent
    if parent.sentinel in wait([pipe, parent.sentinel]):
        return
    try:
        arguments = pipe.recv()
    except (EOFError, ConnectionError):
        return  # the HTTP process has ended
    process.main(pipe, stderr, *arguments)
