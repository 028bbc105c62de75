"""ggml's scheduler, which holds one live graph and its compute buffer."""

import ctypes
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from cachetools import LRUCache

from denoised.errors import GenerationFailed, OutOfMemory
from denoised.footprint import Bytes
from denoised.runtime.devices import Device, cpu
from denoised.runtime.ggml import F32, ggml, header, take_error
from denoised.runtime.graph import Graph

Built = TypeVar("Built")

_KEPT_GRAPHS = 8


class Backends:
    """ggml's back end for each of these GPUs, and for the CPU."""

    def __init__(self, gpus: list[Device], threads: int) -> None:
        self.handles = {device: device.open(threads) for device in [*gpus, cpu()]}
        self._configured = threads, None

    def configure(self, threads: int, abort_callback: Any) -> None:
        """Sets how the CPU computes the next graphs."""
        if (threads, abort_callback) != self._configured:
            self._configured = threads, abort_callback
            cpu().set_threads(self.handles[cpu()], threads)
            cpu().set_abort_callback(self.handles[cpu()], abort_callback)

    def free(self) -> None:
        for handle in self.handles.values():
            ggml.backend_free(handle)


class Scheduler:
    def __init__(self, backends: Backends, gpus: list[Device], capacity: int) -> None:
        """Schedulers that share their back ends also share each GPU's workspace."""
        self.gpus = gpus
        self._devices = [*gpus, cpu()]
        self._capacity = capacity
        self._backends = [backends.handles[device] for device in self._devices]
        self._handle = self._new_handle()
        self._kept = LRUCache[Hashable, tuple[Graph, bytes, Any]](_KEPT_GRAPHS)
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
        if kept := self._kept.get(key):
            graph, unallocated, built = kept
            self._switch(graph)
            graph.restore(unallocated)
        else:
            built = build(graph := self.new_graph())
            unallocated = graph.snapshot()
        self.allocate()
        self._kept[key], self._live = (graph, unallocated, built), key
        return built

    def measure(self) -> Bytes:
        """The live graph's compute buffer. A scheduler that has measured cannot compute."""
        sizes = (ctypes.c_size_t * len(self._devices))()
        ggml.backend_sched_reserve_size(self._handle, self.graph.handle, sizes)
        return Bytes({each.name: size for each, size in zip(self._devices, sizes, strict=True)})

    def allocate(self) -> None:
        if not ggml.backend_sched_alloc_graph(self._handle, self.graph.handle):
            # ggml keeps the failed plan without a buffer, and would crash on the same graph again.
            ggml.backend_sched_free(self._handle)
            self._handle = self._new_handle()
            raise OutOfMemory(f"no memory for a step's compute buffer ({take_error()})")

    def reserve(self) -> None:
        """Allocates the live graph's compute buffer. Its other tensors need not exist yet."""
        if not ggml.backend_sched_reserve(self._handle, self.graph.handle):
            raise OutOfMemory(f"no memory for a step's compute buffer ({take_error()})")
        # The OS gives pages only once they are written, so clear the buffer. An input finds it.
        graph = self.new_graph()
        probe = graph.input(F32, 1)
        graph.output(graph.relu(probe))
        self.allocate()
        ggml.backend_buffer_clear(header(probe).buffer, 0)

    def compute(self) -> None:
        if status := ggml.backend_sched_graph_compute(self._handle, self.graph.handle):
            raise GenerationFailed(f"the device failed a step with status {status}")

    def free(self) -> None:
        ggml.backend_sched_free(self._handle)
        self._kept.clear()

    def _new_handle(self) -> int:
        count = len(self._backends)
        backends = (ctypes.c_void_p * count)(*self._backends)
        return int(ggml.backend_sched_new(backends, None, count, self._capacity, False, True))

    def _switch(self, graph: Graph) -> None:
        ggml.backend_sched_reset(self._handle)
        self.graph, self._live = graph, None


@contextmanager
def own_scheduler(gpus: list[Device], threads: int, capacity: int) -> Iterator[Scheduler]:
    """Yields a scheduler with back ends of its own, for work outside the steps."""
    backends = Backends(gpus, threads)
    scheduler = Scheduler(backends, gpus, capacity)
    try:
        yield scheduler
    finally:
        scheduler.free()
        backends.free()
