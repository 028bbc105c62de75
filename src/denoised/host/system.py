"""Helpers for processes, and system calls that not every operating system has.

Grammar workers and the installer import this module, so all imports but those of the standard
library, and all slow ones, are inside the functions.
"""

import mmap
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES")


def in_child(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls a function in a spawned process. Raises `ChildProcessError` if that process dies."""
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
    from multiprocessing import get_context

    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        try:
            return child.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise ChildProcessError(str(error)) from None


@cache
def warn_once(text: str) -> None:
    """Logs a warning once per process, as planning builds a model's graph several times."""
    import structlog

    structlog.get_logger().warning(text)


def reason(error: OSError) -> str:
    """Says why a call failed. Libraries such as NumPy raise `OSError` without a `strerror`."""
    return error.strerror or str(error) or type(error).__name__


def release_pages(pages: mmap.mmap, offset: int, size: int) -> None:
    """Drops a range of a mapped file from our resident memory, once it has been copied."""
    if hasattr(mmap, "MADV_DONTNEED"):
        start = offset - offset % mmap.PAGESIZE
        pages.madvise(mmap.MADV_DONTNEED, start, size + offset - start)


def leave_signals_to_parent() -> None:
    """Ignores stop signals: they reach the whole process group, and the parent must drain first."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


@contextmanager
def signals_held() -> Iterator[None]:
    """Blocks SIGINT and SIGTERM. A child inherits that, so they cannot end it as it starts."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # starting it later would unblock the signals
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def no_core_dumps() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def redirect_stderr(to: socket.socket) -> None:
    """Redirects stderr, for C libraries too. Not on Windows, where a socket is not a file."""
    if os.name == "posix":
        os.dup2(to.fileno(), 2)


def on_hangup(action: Callable[[], None]) -> None:
    import asyncio

    if hasattr(signal, "SIGHUP"):
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, action)


def keep_little_unsent(listener: socket.socket) -> None:
    """Keeps the kernel from queueing megabytes of stale previews for a slow client."""
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        with suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 16 << 10)


def is_x86() -> bool:
    import platform

    return platform.machine() in ("x86_64", "AMD64")  # the second is Windows's name


def cards_are_hidden() -> bool:
    """Whether the user has hidden all cards with an environment variable."""
    return any(os.environ.get(name) in ("", "-1") for name in _VISIBILITY_VARIABLES)


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return (Path(base) if base else Path.home() / ".cache") / "denoised"
