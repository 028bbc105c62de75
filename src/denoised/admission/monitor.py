"""Tracks each device's free memory. Probes can fail or hang, so each runs in its own thread."""

import asyncio
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from denoised.admission.books import Reading
from denoised.host import cards, cgroups
from denoised.host.footprint import HOST, GpuReading

_INTERVAL_SECONDS = 0.25
STALE_SECONDS = 5.0
_FIRST_READING_SECONDS = 2.0


def read_host(mapped: int = 0, root: Path = cgroups.ROOT) -> Reading:
    """Reads host memory. `mapped` weights count as used, though the OS calls them reclaimable."""
    host = psutil.virtual_memory()
    total = host.total
    free = host.available
    for group in cgroups.memory_limits(root):
        total = min(total, group.limit)
        free = min(free, group.limit - group.used)
    source = "cgroup" if total < host.total else "psutil"
    return Reading(total=total, free=max(free - mapped, 0), source=source)


def _read_nvml(pci_id: str) -> Reading:
    total, free = cards.nvml_memory(pci_id)
    return Reading(total=total, free=free, source="nvml")


def _read_drm(pci_id: str, root: Path) -> Reading:
    total, used = cards.drm_memory(pci_id, root)
    return Reading(total=total, free=total - used, source="drm_sysfs")


class _Probe:
    """Reads one source again and again, in a thread."""

    def __init__(self, read: Callable[[], Reading], stopped: threading.Event) -> None:
        self.latest: Reading | None = None
        self.tried = threading.Event()
        threading.Thread(target=self._repeat, args=(read, stopped), daemon=True).start()

    def fresh(self) -> Reading | None:
        latest = self.latest
        if latest and time.monotonic() - latest.taken_at < STALE_SECONDS:
            return latest
        return None

    def _repeat(self, read: Callable[[], Reading], stopped: threading.Event) -> None:
        while not stopped.is_set():
            began = time.monotonic()
            try:
                self.latest = replace(read(), taken_at=began)
            except Exception:  # no such driver, no permission, or a card that fell off the bus
                self.latest = None
            self.tried.set()
            stopped.wait(_INTERVAL_SECONDS if self.latest else STALE_SECONDS)


class Monitor:
    def __init__(self, root: Path = cgroups.ROOT) -> None:
        self.mapped = 0  # bytes of weights that are mapped from the model's file
        self.cache_bytes = 0  # of the prompt cache
        self.gpus: dict[str, GpuReading] = {}
        self._root = root
        self._stopped = threading.Event()
        self._from_engine: dict[str, Reading] = {}
        self._probes = {HOST: [_Probe(self._read_host, self._stopped)]}

    def update(self, gpus: list[GpuReading], cache_bytes: int = 0) -> None:
        """Records ggml's readings of the GPUs in use, the fallback for a GPU with no probe."""
        self.cache_bytes = cache_bytes
        for gpu in gpus:
            self.gpus[gpu.name] = gpu
            self._from_engine[gpu.name] = Reading(
                total=gpu.total, free=gpu.free, taken_at=time.monotonic(), source="ggml"
            )
            if gpu.name not in self._probes and gpu.pci_id:
                self._probes[gpu.name] = [
                    _Probe(partial(_read_nvml, gpu.pci_id), self._stopped),
                    _Probe(partial(_read_drm, gpu.pci_id, self._root), self._stopped),
                ]

    async def settle(self) -> None:
        """Waits a short while for each probe's first answer."""
        deadline = time.monotonic() + _FIRST_READING_SECONDS
        for probes in self._probes.values():
            for probe in probes:
                if not probe.tried.is_set():
                    await asyncio.to_thread(probe.tried.wait, deadline - time.monotonic())

    def readings(self) -> dict[str, Reading]:
        """Returns the latest readings. A device with none is limited by our accounting alone."""
        found = dict(self._from_engine)
        for name, probes in self._probes.items():
            for probe in probes:
                reading = probe.fresh()
                if reading and self._describes(name, reading):
                    found[name] = reading
                    break
        return found

    def host(self) -> Reading:
        (probe,) = self._probes[HOST]
        return probe.latest or Reading(total=psutil.virtual_memory().total, free=0)

    def stop(self) -> None:
        self._stopped.set()

    def _read_host(self) -> Reading:
        return replace(read_host(self.mapped, self._root), reclaimable=self.cache_bytes)

    def _describes(self, name: str, reading: Reading) -> bool:
        """Whether a reading is of this device. A MIG slice has the PCI id of its whole card."""
        if name == HOST:
            return True
        return abs(reading.total - self.gpus[name].total) < 0.1 * reading.total
