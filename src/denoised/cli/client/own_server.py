"""A `denoised serve` that lives as long as the command that needs it."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from denoised.errors import StartupError

_STOP_SECONDS = 30


@dataclass(frozen=True)
class OwnServer:
    url: str
    process: psutil.Process

    async def resident_memory(self) -> int:
        total = 0
        with suppress(psutil.Error):
            for process in (self.process, *self.process.children()):
                total += process.memory_info().rss
        return total


@contextmanager
def own_server(arguments: Sequence[str], key: str, port: int) -> Iterator[OwnServer]:
    ours = ["--host", "127.0.0.1", "--port", str(port), "--no-audit", "--log-level", "info"]
    with subprocess.Popen(
        [sys.executable, "-m", "denoised.cli.child_server", "serve", *arguments, *ours],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"DENOISED_API_KEY": key},
        errors="replace",
    ) as process:
        try:
            lines = process.stderr or ()
            url = _await_ready(lines)
            threading.Thread(target=_pass_on, args=(lines,), daemon=True).start()
            yield OwnServer(url, psutil.Process(process.pid))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


def _await_ready(lines: Iterable[str]) -> str:
    for line in lines:
        sys.stderr.write(line)
        if found := re.search(r"is ready at (\S+)", line):
            return found[1]
    raise StartupError("the server did not start")


def _pass_on(lines: Iterable[str]) -> None:
    with suppress(ValueError):  # the pipe was closed
        sys.stderr.writelines(lines)
