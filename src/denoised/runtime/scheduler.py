"""ggml's scheduler, which holds one live graph and the scratch memory for it."""

import ctypes

from denoised.errors import GenerationFailed, OutOfMemory
from denoised.footprint import Bytes
from denoised.runtime.devices import Device, cpu
from denoised.runtime.ggml import F32, ggml, head, take_error
from denoised.runtime.graph import Graph


class Scheduler:
    def __init__(self, gpus: list[Device], threads: int, capacity: int) -> None:
        self._devices = [*gpus, cpu()]
        self._capacity = capacity
        self._backends = [device.open(threads) for device in self._devices]
        backends = (ctypes.c_void_p * len(self._backends))(*self._backends)
        self._handle = ggml.backend_sched_new(backends, None, len(backends), capacity, False, True)
        self.graph = Graph(1)

    def new_graph(self) -> Graph:
        """Replaces the live graph with an empty one."""
        ggml.backend_sched_reset(self._handle)
        self.graph.free()
        self.graph = Graph(self._capacity)
        return self.graph

    def measure(self) -> Bytes:
        """The scratch that the live graph needs. A scheduler that has measured cannot compute."""
        sizes = (ctypes.c_size_t * len(self._devices))()
        ggml.backend_sched_reserve_size(self._handle, self.graph.handle, sizes)
        total = Bytes()
        for device, size in zip(self._devices, sizes, strict=True):
            total[device.memory] += size
        return total

    def allocate(self) -> None:
        if not ggml.backend_sched_alloc_graph(self._handle, self.graph.handle):
            raise OutOfMemory(f"no memory for a step's scratch ({take_error()})")

    def reserve(self) -> None:
        """Takes the scratch of the live graph, whose other tensors need not exist yet."""
        if not ggml.backend_sched_reserve(self._handle, self.graph.handle):
            raise OutOfMemory(f"no memory for a step's scratch ({take_error()})")
        # The host lends pages only once they are written, and any input lies in its scratch.
        graph = self.new_graph()
        probe = graph.input(F32, 1)
        graph.output(graph.relu(probe))
        self.allocate()
        ggml.backend_buffer_clear(head(probe).buffer, 0)

    def compute(self) -> None:
        if status := ggml.backend_sched_graph_compute(self._handle, self.graph.handle):
            raise GenerationFailed(f"the device failed a step with status {status}")

    def free(self) -> None:
        ggml.backend_sched_free(self._handle)
        self.graph.free()
        for backend in self._backends:
            ggml.backend_free(backend)
