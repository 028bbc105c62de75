"""Child processes for work on users' schemas: a thread could hang, or crash the server."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from denoised.errors import CompilerLost
from denoised.host import system

Child = subprocess.Popen[bytes]

# A child writes this once it has started, so that a slow or failed start is not blamed on a schema.
_BEGUN = b"+"
_START_SECONDS = 60


def start_child(module: str) -> Child:
    """Runs a module of this package, and waits until that has called `say_begun`."""
    command = [sys.executable, "-P", "-m", f"denoised.grammar.{module}"]
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError as error:
        raise lost(f"could not start ({system.reason(error)})") from None
    assert child.stdout
    with killed_after(child, _START_SECONDS):
        has_begun = child.stdout.read(len(_BEGUN))
    if not has_begun:
        child.communicate()
        raise lost(f"could not start (status {child.returncode})")
    return child


def say_begun() -> None:
    sys.stdout.buffer.write(_BEGUN)
    sys.stdout.buffer.flush()


@contextmanager
def killed_after(child: Child, seconds: float) -> Iterator[threading.Event]:
    """Kills the child if the block outlasts the time. Yields an event that is set if it does."""
    timed_out = threading.Event()

    def kill() -> None:
        timed_out.set()
        child.kill()

    timer = threading.Timer(seconds, kill)
    timer.daemon = True
    timer.start()
    try:
        yield timed_out
    finally:
        timer.cancel()


def lost(what: str) -> CompilerLost:
    return CompilerLost(f"the process that works on schemas {what}; try again", retry_after=1)
