"""The number of threads, on made-up machines."""

import os
from types import SimpleNamespace

import pytest

from denoised.host import cpus

SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
# Two performance cores with two threads each, and four efficiency cores.
HYBRID = {SIBLINGS.format(cpu): str(cpu // 2 if cpu < 4 else cpu) for cpu in range(8)}
INTEL = HYBRID | {"sys/devices/cpu_atom/cpus": "4-6,7\n"}
ARM = {SIBLINGS.format(cpu): str(cpu) for cpu in range(8)} | {
    f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity": str(capacity)
    for cpu, capacity in enumerate([400] * 5 + [860] * 2 + [1024])
}
QUOTA = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "350000 100000"}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (HYBRID, range(8), 6),
        (INTEL, range(8), 2),
        (INTEL, [0, 1, 5], 1),
        (INTEL, range(4, 8), 4),
        (ARM, range(8), 3),
        (HYBRID | QUOTA, range(8), 3),
    ],
)
def test_the_default_counts_performance_cores_within_the_quota(
    tmp_path, monkeypatch, files, allowed, expected
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert cpus.usable_cores(tmp_path) == expected


def test_threads_give_way_to_other_programs_on_our_cpus_and_come_back(monkeypatch):
    clock, ours, busy = SimpleNamespace(now=0.0), SimpleNamespace(seconds=0.0), [0.0] * 5
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    fake = SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: ours.seconds)
    monkeypatch.setattr(cpus, "time", fake)
    monkeypatch.setattr(
        cpus.psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=s, system=0) for s in busy]
    )
    idle = cpus.IdleCores()

    def after(loads, own):
        clock.now += 1
        ours.seconds += own
        busy[:] = map(sum, zip(busy, loads, strict=True))
        return idle.count()

    assert after([1, 1, 1, 1, 1], own=3.8) == 4
    assert after([1, 1, 1, 1, 0], own=3.5) == 3
    assert after([1, 1, 1, 1, 0], own=0.2) == 1
    assert after([1, 0, 0, 0, 0], own=1.0) == 4
