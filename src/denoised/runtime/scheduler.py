"""ggml's scheduler, which holds one live graph and the scratch memory for it."""

import ctypes
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from denoised.errors import GenerationFailed, OutOfMemory
from denoised.footprint import Bytes
from denoised.runtime.devices import Device, cpu
from denoised.runtime.ggml import F32, ggml, head, take_error
from denoised.runtime.graph import Graph

Built = TypeVar("Built")

_KEPT_GRAPHS = 8


class Scheduler:
    def __init__(self, gpus: list[Device], threads: int, capacity: int) -> None:
        self._devices = [*gpus, cpu()]
        self._capacity = capacity
        self._backends = [device.open(threads) for device in self._devices]
        backends = (ctypes.c_void_p * len(self._backends))(*self._backends)
        self._handle = ggml.backend_sched_new(backends, None, len(backends), capacity, False, True)
        self._kept: dict[Hashable, tuple[Graph, bytes, Any]] = {}  # the latest used is last
        self._live: Hashable = None
        self.graph = Graph(1)

    def new_graph(self) -> Graph:
        """Replaces the live graph with an empty one."""
        self._switch(Graph(self._capacity))
        return self.graph

    def prepare(self, key: Hashable, build: Callable[[Graph], Built]) -> Built:
        """Makes the graph of this key live and allocated. It is built only if it is not kept."""
        built: Built
        if key == self._live:
            built = self._kept[key][2]
            return built
        if kept := self._kept.pop(key, None):
            graph, unallocated, built = kept
            self._switch(graph)
            graph.restore(unallocated)
        else:
            built = build(graph := self.new_graph())
            unallocated = graph.snapshot()
        self.allocate()
        self._kept[key], self._live = (graph, unallocated, built), key
        if len(self._kept) > _KEPT_GRAPHS:
            del self._kept[next(iter(self._kept))]
        return built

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
        self._kept.clear()
        for backend in self._backends:
            ggml.backend_free(backend)

    def _switch(self, graph: Graph) -> None:
        ggml.backend_sched_reset(self._handle)
        self.graph, self._live = graph, None
