"""Which device holds each layer. The rules are llama.cpp's."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from denoised.footprint import GpuReading
from denoised.runtime.devices import Device, cpu

OUTPUT = -1  # the head counts as one more layer, after the last


@dataclass(frozen=True)
class Placement:
    layers: tuple[Device, ...]
    host_expert_layers: int = 0  # the experts of this many first layers stay in host memory

    @property
    def gpus(self) -> list[Device]:
        return [device for device in dict.fromkeys(self.layers) if device.is_gpu]

    @property
    def gpu_layers(self) -> dict[str, int]:
        return {gpu.name: self.layers.count(gpu) for gpu in self.gpus}

    @property
    def memory_layers(self) -> dict[str, int]:
        """By whose books they are on."""
        return dict(Counter(device.memory for device in self.layers))

    def readings(self) -> list[GpuReading]:
        """Of the GPUs in use that have memory of their own."""
        return [gpu.reading() for gpu in self.gpus if gpu.memory == gpu.name]

    def of_experts(self, layer: int) -> Device:
        return cpu() if layer < self.host_expert_layers else self.layers[layer]


def place(
    layers: int, offloaded: int, shares: dict[Device, float], host_expert_layers: int = 0
) -> Placement:
    """Puts the last `offloaded` layers on the GPUs, in proportion to their shares."""
    gpus = [device for device, share in shares.items() if share > 0]
    offloaded = min(offloaded, layers + 1) if gpus else 0
    bounds = list(accumulate(shares[device] for device in gpus))
    on_gpus = [gpus[bisect_right(bounds, bounds[-1] * i / offloaded)] for i in range(offloaded)]
    return Placement((*[cpu()] * (layers + 1 - offloaded), *on_gpus), host_expert_layers)
