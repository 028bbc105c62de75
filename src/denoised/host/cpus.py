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

_SAMPLE_SECONDS = 0.2  # the system counts CPU time in ticks of 10 ms
_TOLERATED_CORES = 0.4  # our HTTP process and the system's own work stay below this
_EFFICIENCY_SHARE = 0.6  # an Arm core rated below this share of the best is an efficiency core


def usable_cores(root: Path = cgroups.ROOT) -> int:
    """Counts the physical performance cores that we may use, within our cgroup's quota."""
    return min([_performance_cores(root), *cgroups.cpu_quotas(root)])


class IdleCores:
    """Watches what other programs leave of our CPUs.

    ggml's threads spin while they wait for each other after every operation. If one has to share
    its core, a step can take fifty times as long, so it is better to use one thread fewer.
    """

    def __init__(self) -> None:
        self._count = len(_allowed())
        self._sampled_at = time.monotonic()
        self._others_seconds = _others_cpu_seconds()

    def count(self) -> int:
        now = time.monotonic()
        elapsed = now - self._sampled_at
        if elapsed >= _SAMPLE_SECONDS:
            others_seconds = _others_cpu_seconds()
            busy_cores = (others_seconds - self._others_seconds) / elapsed
            self._count = max(math.floor(len(_allowed()) - busy_cores + _TOLERATED_CORES), 1)
            self._sampled_at = now
            self._others_seconds = others_seconds
        return self._count


def _others_cpu_seconds() -> float:
    """Returns the seconds that other processes have spent on our CPUs."""
    allowed = _allowed()
    busy = 0.0
    for cpu, times in enumerate(psutil.cpu_times(percpu=True)):
        if cpu in allowed:
            busy += times.user + times.system + getattr(times, "nice", 0)
    return busy - time.process_time()


def _allowed() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _performance_cores(root: Path) -> int:
    """Leaves out efficiency cores, as the others would wait for them after every operation."""
    with suppress(OSError, ValueError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            return int(subprocess.check_output(["sysctl", "-n", "hw.perflevel0.physicalcpu"]))
        return _linux_performance_cores(root)
    allowed = len(_allowed())
    physical = psutil.cpu_count(logical=False) or allowed
    return min(physical, allowed)


def _linux_performance_cores(root: Path) -> int:
    cpus = _allowed() - _efficiency_cpus(root)
    if not cpus:
        cpus = _allowed()
    # The hardware threads of one core all have the same list of siblings.
    return len({_read_cpu_file(root, cpu, "topology/thread_siblings_list") for cpu in cpus})


def _efficiency_cpus(root: Path) -> set[int]:
    with suppress(OSError):  # Intel lists them
        return _parse_cpu_list((root / "sys/devices/cpu_atom/cpus").read_text())
    with suppress(OSError):  # Arm rates each core
        capacities = {cpu: int(_read_cpu_file(root, cpu, "cpu_capacity")) for cpu in _allowed()}
        threshold = _EFFICIENCY_SHARE * max(capacities.values())
        return {cpu for cpu, capacity in capacities.items() if capacity < threshold}
    return set()


def _read_cpu_file(root: Path, cpu: int, name: str) -> str:
    return (root / f"sys/devices/system/cpu/cpu{cpu}" / name).read_text()


def _parse_cpu_list(text: str) -> set[int]:
    """Reads a list such as "16-23,26"."""
    cpus: set[int] = set()
    for part in text.split(","):
        first, _, last = part.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus
