"""Readings of memory from the system. Any of these may fail, or block."""

from functools import cache
from pathlib import Path

import psutil
import pynvml

from denoised import cards, cgroups
from denoised.admission.gate import Reading


def read_host(mapped: int = 0, root: Path = cgroups.ROOT) -> Reading:
    """`mapped` weights look reclaimable to the system, but we cannot do without them."""
    system = psutil.virtual_memory()
    total, free = system.total, system.available - mapped
    for group in cgroups.memory_limits(root):
        total, free = min(total, group.limit), min(free, group.limit - group.used - mapped)
    return Reading(total, max(free, 0), source="cgroup" if total < system.total else "psutil")


def read_nvml(pci_id: str) -> Reading:
    """By PCI id, because NVML ignores CUDA_VISIBLE_DEVICES and numbers cards its own way."""
    _start_nvml()
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByPciBusId(pci_id))
    return Reading(memory.total, memory.free, source="nvml")


def read_drm(pci_id: str, root: Path = cgroups.ROOT) -> Reading:
    total, used = cards.drm_memory(pci_id, root)
    return Reading(total, total - used, source="drm_sysfs")


@cache
def _start_nvml() -> None:
    pynvml.nvmlInit()
