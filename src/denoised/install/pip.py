"""Runs pip with its output in a log, and shows only a build's progress."""

import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

SITE_PACKAGES = Path(sysconfig.get_path("platlib"))  # where pip installs

_STEP = re.compile(r" *\[(\d+)/(\d+)\]")  # as Ninja counts
_NO_COMPILER = re.compile(r"No CMAKE_C(XX)?_COMPILER could be found|Could not find (the )?compiler")


class InstallFailed(Exception):
    """The message says why, in a few words."""


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Pip:
    def __init__(self, log: Path) -> None:
        self.log = log
        log.write_text("")

    def install(self, *arguments: str, variables: Mapping[str, str] | None = None) -> None:
        self._run(["install", "--verbose", *arguments], variables or {})

    def uninstall(self, package: str) -> None:
        self._run(["uninstall", "--yes", package], {})

    def _run(self, arguments: list[str], variables: Mapping[str, str]) -> None:
        lines = []
        tenths_shown = 0
        with subprocess.Popen(
            [sys.executable, "-m", "pip", *arguments],
            env={**os.environ, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                lines.append(line)
                step = _STEP.match(line)
                tenths = 10 * int(step[1]) // int(step[2]) if step else 0
                if tenths > tenths_shown:
                    tenths_shown = tenths
                    say(f"Compiling llama.cpp: {10 * tenths}%")
        output = "".join(lines)
        with self.log.open("a", encoding="utf-8") as log:
            log.write(output)
        if process.returncode:
            raise _failure(output)


def _failure(output: str) -> Exception:
    if "No space left on device" in output:
        return OSError("No space left on device")  # no other build would fare better
    if _NO_COMPILER.search(output):
        return InstallFailed("there is no C++ compiler, such as Debian's build-essential has")
    if "No matching distribution" in output:
        return InstallFailed("a package could not be downloaded")
    return InstallFailed("pip failed")
