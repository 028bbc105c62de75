"""Readings of memory from the system. Any of these may fail, or block."""

from functools import cache
from pathlib import Path

import psutil
import pynvml

from denoised import cgroups
from denoised.admission.gate import Reading


def read_host(mapped: int = 0, root: Path = cgroups.ROOT) -> Reading:
    """`mapped` weights look reclaimable to the system, but we cannot do without them."""
    system = psutil.virtual_memory()
    total, free = system.total, system.available - mapped
    for group in cgroups.memory_limits(root):
        uncounted = max(mapped - group.active_file, 0)
        total, free = min(total, group.limit), min(free, group.limit - group.used - uncounted)
    return Reading(total, max(free, 0), source="cgroup" if total < system.total else "psutil")


def read_nvml(pci_id: str) -> Reading:
    """By PCI id, because NVML ignores CUDA_VISIBLE_DEVICES and numbers cards its own way."""
    _start_nvml()
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByPciBusId(pci_id))
    return Reading(memory.total, memory.free, source="nvml")


def read_drm(pci_id: str, root: Path = cgroups.ROOT) -> Reading:
    for device in root.glob("sys/class/drm/card*/device"):
        if device.resolve().name == pci_id:
            total, used = (
                int((device / f"mem_info_vram_{n}").read_text()) for n in ("total", "used")
            )
            return Reading(total, total - used, source="drm_sysfs")
    raise FileNotFoundError(f"no DRM card at {pci_id}")


@cache
def _start_nvml() -> None:
    pynvml.nvmlInit()
