"""How many threads should compute: at most, and right now beside other programs."""

import math
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from denoised.host import cgroups

_WINDOW_SECONDS = 0.2  # the system counts CPU time in ticks of 10 ms
_TOLERATED = 0.4  # of a core; our HTTP process and the system's own work stay below it


def usable_cores(root: Path = cgroups.ROOT) -> int:
    """Counts the physical performance cores that we may use, within our cgroup's quota."""
    return min([_performance_cores(root), *cgroups.cpu_quotas(root)])


class IdleCores:
    """Watches what other programs leave of our CPUs.

    ggml's threads spin while they wait for each other after every operation. If one has to share
    its core, a step can take fifty times as long, so it is better to use one thread fewer.
    """

    def __init__(self) -> None:
        self._count, self._last = len(_allowed()), self._clocks()

    def count(self) -> int:
        if time.monotonic() - self._last[0] >= _WINDOW_SECONDS:
            before, self._last = self._last, self._clocks()
            others = (self._last[1] - before[1]) / (self._last[0] - before[0])
            self._count = max(math.floor(len(_allowed()) - others + _TOLERATED), 1)
        return self._count

    def _clocks(self) -> tuple[float, float]:
        """Returns the time, and the seconds that others have spent on our CPUs."""
        allowed = _allowed()
        times = (each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in allowed)
        busy = sum(each.user + each.system + getattr(each, "nice", 0) for each in times)
        return time.monotonic(), busy - time.process_time()


def _allowed() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _performance_cores(root: Path) -> int:
    """An efficiency core would hold back the others, which wait for it after every operation."""
    with suppress(OSError, ValueError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            return int(subprocess.check_output(["sysctl", "-n", "hw.perflevel0.physicalcpu"]))
        folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in _allowed()}
        fast = folders.keys() - _efficiency_cpus(root, folders) or folders.keys()
        return len({(folders[cpu] / "topology/thread_siblings_list").read_text() for cpu in fast})
    return min(psutil.cpu_count(logical=False) or len(_allowed()), len(_allowed()))


def _efficiency_cpus(root: Path, folders: dict[int, Path]) -> set[int]:
    with suppress(OSError):  # Intel lists them, as in "16-23,26"
        listed = (root / "sys/devices/cpu_atom/cpus").read_text().split(",")
        ends = [list(map(int, each.split("-"))) for each in listed]
        return {cpu for each in ends for cpu in range(each[0], each[-1] + 1)}
    with suppress(OSError):  # Arm rates each core
        rated = {cpu: int((each / "cpu_capacity").read_text()) for cpu, each in folders.items()}
        return {cpu for cpu, capacity in rated.items() if capacity < 0.6 * max(rated.values())}
    return set()
