"""The probes, on trees of files that stand for /proc and /sys, and on a fake NVML."""

import asyncio
import threading
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from denoised.admission import monitor as monitoring
from denoised.admission.monitor import Monitor, read_host
from denoised.host import cgroups
from denoised.host.footprint import GpuReading
from harness.server import wait_until
from tests.support.files import tree

PCI = "0000:c1:00.0"
V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/memory.max": "1000",
    "sys/fs/cgroup/pod/memory.current": "900",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 300\nactive_file 100\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/app/cpu.max": "250000 100000\n",
    "sys/fs/cgroup/pod/cpu.max": "max 100000\n",
}
# A hybrid host, seen from a container whose own group is mounted at the top.
V1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 300\ntotal_active_file 100\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_a_cgroup_or_its_ancestor_bounds_the_host(tmp_path, files):
    root = tree(tmp_path, files)
    reading = read_host(0, root)
    assert (reading.total, reading.free, reading.source) == (1000, 500, "cgroup")
    assert read_host(250, root).free == 250  # mapped weights are page cache that we need
    assert list(cgroups.cpu_quotas(root)) == [2]


def test_a_cgroups_throttling_limit_counts_too(tmp_path):
    reading = read_host(0, tree(tmp_path, V2 | {"sys/fs/cgroup/pod/memory.high": "800"}))
    assert (reading.total, reading.free) == (800, 300)


def test_a_model_in_the_page_cache_of_a_restarted_pod_counts_as_free(tmp_path):
    cached = {"sys/fs/cgroup/pod/memory.stat": "anon 250\ninactive_file 0\nactive_file 650\n"}
    assert read_host(0, tree(tmp_path, V2 | cached)).free == 750


@pytest.mark.parametrize(
    "files", [{}, V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": str(2**63 - 4096)}]
)
def test_without_a_limit_the_host_counts(tmp_path, files):
    assert read_host(0, tree(tmp_path, files)).total == psutil.virtual_memory().total


@pytest.fixture
def nvml(monkeypatch):
    """`cards` maps a PCI id to a function that gives its total and free memory."""
    cards = {}

    def memory(pci_id):
        if pci_id not in cards:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return SimpleNamespace(**dict(zip(("total", "free"), cards[pci_id](), strict=True)))

    fake = SimpleNamespace(
        nvmlInit=lambda: None, nvmlDeviceGetHandleByPciBusId=str, nvmlDeviceGetMemoryInfo=memory
    )
    monkeypatch.setattr("denoised.host.cards.pynvml", fake)
    return cards


@pytest.fixture
def watch(tmp_path, nvml):
    monitor = Monitor(tmp_path)

    def start():
        monitor.update(
            [GpuReading(name="CUDA0", description="a card", pci_id=PCI, total=1000, free=900)]
        )
        asyncio.run(monitor.settle())
        return lambda: (monitor.readings()["CUDA0"].source, monitor.readings()["CUDA0"].free)

    yield start
    monitor.stop()


def test_nvml_is_asked_about_the_card_in_use_and_asked_again(nvml, watch):
    nvml |= {"0000:01:00.0": lambda: (8000, 8000), PCI: lambda: (1010, 700)}
    reading = watch()
    assert reading() == ("nvml", 700)
    nvml[PCI] = lambda: (1010, 300)
    wait_until(lambda: reading() == ("nvml", 300))


def test_drm_serves_where_nvml_does_not(tmp_path, watch):
    for card, (pci_id, used) in enumerate({"0000:01:00.0": "1", PCI: "400"}.items()):
        device = tree(
            tmp_path / "sys/devices" / pci_id,
            {"mem_info_vram_total": "1000", "mem_info_vram_used": used},
        )
        (folder := tmp_path / f"sys/class/drm/card{card}").mkdir(parents=True)
        (folder / "device").symlink_to(device)
    assert watch()() == ("drm_sysfs", 600)


def no_permission():
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)


@pytest.mark.parametrize("card", [no_permission, lambda: (7000, 6000)], ids=["refused", "mig"])
def test_ggml_serves_where_nvml_fails_or_sees_more_than_our_slice(nvml, watch, card):
    nvml[PCI] = card
    assert watch()() == ("ggml", 900)


def test_a_probe_that_hangs_is_passed_over(nvml, watch, monkeypatch):
    nvml[PCI] = lambda: (1000, 700)
    reading, released = watch(), threading.Event()
    nvml[PCI] = lambda: released.wait() and (1000, 700)
    monkeypatch.setattr(monitoring, "STALE_SECONDS", 0.5)
    wait_until(lambda: reading() == ("ggml", 900))
    released.set()
    wait_until(lambda: reading() == ("nvml", 700))
