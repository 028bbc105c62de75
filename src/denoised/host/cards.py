"""The graphics cards that the system sees, whether or not this build of ggml can use them."""

from functools import cache
from pathlib import Path

import pynvml

from denoised.host.cgroups import ROOT

_LEAST_USEFUL_BYTES = 4 << 30  # anything smaller is a CPU's integrated graphics


def drm_memory(pci_id: str, root: Path = ROOT) -> tuple[int, int]:
    """Returns total and used VRAM. Only AMD's driver reports it; others raise OSError."""
    for device in root.glob("sys/class/drm/card*/device"):
        if device.resolve().name == pci_id:
            total = int((device / "mem_info_vram_total").read_text())
            used = int((device / "mem_info_vram_used").read_text())
            return total, used
    raise FileNotFoundError(f"no DRM card at {pci_id}")


def nvml_memory(pci_id: str) -> tuple[int, int]:
    """Returns total and free VRAM, by PCI id: NVML's indices ignore CUDA_VISIBLE_DEVICES."""
    _start_nvml()
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByPciBusId(pci_id))
    return memory.total, memory.free


def nvidia_card() -> str | None:
    """Returns the name of the first NVIDIA card, if there is one."""
    try:
        _start_nvml()
        return str(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))
    except pynvml.NVMLError:
        return None


def amd_card(root: Path = ROOT) -> str | None:
    """Describes the first AMD card with a device file: in a container, sysfs lists others too."""
    for size_file in root.glob("sys/class/drm/renderD*/device/mem_info_vram_total"):
        device_file = root / "dev/dri" / size_file.parents[1].name
        if not device_file.exists():
            continue
        total = int(size_file.read_text())
        if total >= _LEAST_USEFUL_BYTES:
            return f"an AMD GPU of {total >> 20} MiB"
    return None


@cache
def _start_nvml() -> None:
    pynvml.nvmlInit()
