"""Which device holds each layer. The rules are llama.cpp's."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from denoised.host.footprint import Footprint, GpuReading
from denoised.runtime.devices import Device, ImaginedGpu, cpu
from denoised.runtime.gguf_file import GgufFile

OUTPUT = -1  # the output head counts as one more layer, after the last


@dataclass(frozen=True)
class Placement:
    layers: tuple[Device, ...]
    host_expert_layers: int = 0  # the experts of this many first layers stay in host memory
    may_upload: bool = True  # host weights, for a GPU to compute with

    @cached_property
    def all_on_gpus(self) -> bool:
        return all(device.is_gpu for device in self.layers) and not self.host_expert_layers

    @property
    def gpus(self) -> list[Device]:
        return [device for device in dict.fromkeys(self.layers) if device.is_gpu]

    @property
    def gpu_layers(self) -> dict[str, int]:
        return {gpu.name: self.layers.count(gpu) for gpu in self.gpus}

    @property
    def device_layers(self) -> dict[str, int]:
        return dict(Counter(device.name for device in self.layers))

    def readings(self) -> list[GpuReading]:
        return [gpu.reading() for gpu in self.gpus]

    @property
    def uploads_host_layers(self) -> bool:
        return self.may_upload and any(gpu.takes_host_layers for gpu in self.gpus)

    def of_tensor(self, name: str) -> Device:
        if name == "token_embd.weight":  # a step reads only a few of its rows
            return cpu()
        if is_expert(name):
            return self.of_experts(layer_of(name))
        return self.layers[layer_of(name)]

    def host_experts(self, file: GgufFile) -> list[str]:
        """Names the stacks of experts that stay in host memory, though their layer is on a GPU."""
        return [
            name
            for name in file.tensors
            if is_expert(name)
            and self.layers[layer_of(name)].is_gpu
            and not self.of_tensor(name).is_gpu
        ]

    def describe(self) -> str:
        """Says what went where, for a log or a plan."""
        shares = [f"{count} on {name}" for name, count in self.device_layers.items()]
        text = f"layers, counting the output layer: {', '.join(shares)}"
        if self.host_expert_layers and self.gpus:
            text += f"; the experts of the first {self.host_expert_layers} stay in host memory"
        return text

    def uploads(self, file: GgufFile) -> Counter[int]:
        """Returns, by layer, the bytes of host weights that a step may upload to a GPU."""
        sizes = Counter[int]()
        if self.uploads_host_layers:
            for name, tensor in file.tensors.items():
                if name.startswith("blk.") and not self.of_tensor(name).is_gpu:
                    sizes[layer_of(name)] += tensor.size
        return sizes

    def charged(self, footprint: Footprint, file: GgufFile) -> Footprint:
        """Adds what ggml's sizes leave out for a GPU that is imagined, or has unified memory."""
        for gpu in self.gpus:
            if isinstance(gpu, ImaginedGpu):
                largest_upload = max(self.uploads(file).values(), default=0)
                footprint = footprint.on_any_card(gpu.name, largest_upload)
            elif gpu.shares_host_memory:
                footprint = footprint.also_on_host(gpu.name, gpu.carve_out())
        return footprint

    def of_experts(self, layer: int) -> Device:
        return cpu() if layer < self.host_expert_layers else self.layers[layer]


def is_expert(tensor_name: str) -> bool:
    return tensor_name.endswith("_exps.weight")


def layer_of(tensor_name: str) -> int:
    if not tensor_name.startswith("blk."):
        return OUTPUT
    return int(tensor_name.split(".")[1])


def place(
    layers: int,
    offloaded: int,
    shares: dict[Device, float],
    host_expert_layers: int = 0,
    *,
    may_upload: bool = True,
) -> Placement:
    """Puts the last `offloaded` layers on the GPUs, in proportion to their shares."""
    gpus = [device for device, share in shares.items() if share > 0]
    offloaded = min(offloaded, layers + 1) if gpus else 0
    bounds = list(accumulate(shares[device] for device in gpus))
    devices = [cpu()] * (layers + 1 - offloaded)
    for index in range(offloaded):
        point = bounds[-1] * index / offloaded
        devices.append(gpus[bisect_right(bounds, point)])
    return Placement(tuple(devices), host_expert_layers=host_expert_layers, may_upload=may_upload)
