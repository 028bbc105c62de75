"""Allocates and computes graphs, through ggml_backend_sched. One graph is live at a time."""

import ctypes
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from denoised.errors import GenerationFailed, OutOfMemory
from denoised.host.footprint import Bytes
from denoised.runtime.devices import Device, cpu
from denoised.runtime.ggml import F32, I32, Tensor, ggml, header
from denoised.runtime.ggml_log import take_error
from denoised.runtime.graph import Graph
from denoised.runtime.kernels import Kernels
from denoised.runtime.placement import Placement

Built = TypeVar("Built")
Inputs = Iterable[tuple[Tensor, Callable[[], NDArray[Any]]]]

_TYPES = {F32: np.float32, I32: np.int32}
KEPT_ON_CPU, KEPT_ON_GPU = 16, 32  # graphs


class GgmlBackends:
    """ggml's back end for each GPU in use, and for the CPU."""

    def __init__(self, placement: Placement, threads: int, kernels: Kernels | None = None) -> None:
        self.kernels = kernels
        self.handles = {device: device.open(threads) for device in [*placement.gpus, cpu()]}
        self.uploads = placement.uploads_host_layers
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


class GraphRunner:
    def __init__(self, backends: GgmlBackends, devices: Sequence[Device], capacity: int) -> None:
        """Inputs go to the first device. Schedulers with the same back ends share workspaces."""
        self.gpus = [device for device in dict.fromkeys(devices) if device.is_gpu]
        self._devices = [*self.gpus, cpu()]
        self._capacity, self._uploads = capacity, backends.uploads
        self._backends = [backends.handles[device] for device in self._devices]
        self.input_backend = backends.handles[devices[0]]
        self._kernels = backends.kernels.library if backends.kernels and not self.gpus else None
        self._handle = self._new_handle()
        kept = KEPT_ON_GPU if self.gpus else KEPT_ON_CPU
        self._kept = LRUCache[Hashable, tuple[Graph, bytes, Any]](kept)
        self._live: Hashable = None
        self.graph = Graph(1)

    def new_graph(self) -> Graph:
        """Replaces the live graph with an empty one."""
        self._switch(Graph(self._capacity, self._kernels))
        return self.graph

    def prepare(self, key: Hashable, build: Callable[[Graph], Built]) -> Built:
        """Makes the graph of this key live and allocated. It is built only if it is not kept."""
        built: Built
        if key == self._live:
            built = self._kept[key][2]
            return built
        if self.gpus:
            # ggml lays a graph out like the one before if it can. CUDA replays a graph only at the
            # addresses that it had last time, so each must get a layout of its own.
            self._allocate_probe()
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
        """The live graph's compute buffer. A runner that has measured cannot compute."""
        sizes = (ctypes.c_size_t * len(self._devices))()
        ggml.backend_sched_reserve_size(self._handle, self.graph.handle, sizes)
        return Bytes({each.name: size for each, size in zip(self._devices, sizes, strict=True)})

    def allocate(self) -> None:
        self._place()
        if not ggml.backend_sched_alloc_graph(self._handle, self.graph.handle):
            # ggml keeps the failed plan without a buffer, and would crash on the same graph again.
            ggml.backend_sched_free(self._handle)
            self._handle = self._new_handle()
            raise OutOfMemory(f"no memory for a step's compute buffer ({take_error()})")

    def reserve(self) -> None:
        """Allocates the live graph's compute buffer. Its other tensors need not exist yet."""
        self._place()
        if not ggml.backend_sched_reserve(self._handle, self.graph.handle):
            raise OutOfMemory(f"no memory for a step's compute buffer ({take_error()})")
        # The OS gives pages only once they are written, so clear the buffer. An input finds it.
        ggml.backend_buffer_clear(header(self._allocate_probe()).buffer, 0)

    def compute(self, inputs: Inputs, outputs: Sequence[Tensor] = ()) -> list[NDArray[Any]]:
        """Queues the inputs, the graph and the reading of F32 or I32 outputs, and waits once.

        Every input that the graph uses must be given: the allocator may have written over any.
        """
        sent = [(t, np.ascontiguousarray(values())) for t, values in inputs if header(t).buffer]
        found = [np.empty(ggml.nbytes(each) // 4, _TYPES[header(each).type]) for each in outputs]
        self._queue(ggml.backend_tensor_set_async, sent)
        if not (status := ggml.backend_sched_graph_compute_async(self._handle, self.graph.handle)):
            self._queue(ggml.backend_tensor_get_async, zip(outputs, found, strict=True))
        ggml.backend_sched_synchronize(self._handle)
        if status:
            raise GenerationFailed(f"the device failed a step with status {status}")
        return found

    def free(self) -> None:
        ggml.backend_sched_free(self._handle)
        self._kept.clear()

    def _new_handle(self) -> int:
        count = len(self._backends)
        backends = (ctypes.c_void_p * count)(*self._backends)
        sizes = count, self._capacity
        return int(ggml.backend_sched_new(backends, None, *sizes, False, self._uploads))

    def _place(self) -> None:
        if self.gpus:
            for tensor in self.graph.on_input_device:
                ggml.backend_sched_set_tensor_backend(self._handle, tensor, self.input_backend)
            for tensor in self.graph.on_cpu:  # an RPC device claims that it can do anything
                ggml.backend_sched_set_tensor_backend(self._handle, tensor, self._backends[-1])

    def _allocate_probe(self) -> Tensor:
        """Makes a graph of one node live, and returns its input, which is on the host."""
        self._switch(graph := Graph(4))
        probe = graph.input(F32, 1, on_host=True)
        graph.output(graph.relu(probe))
        self.allocate()
        return probe

    def _queue(
        self, copy: Callable[..., None], pairs: Iterable[tuple[Tensor, NDArray[Any]]]
    ) -> None:
        for tensor, values in pairs:
            backend = ggml.backend_sched_get_tensor_backend(self._handle, tensor)
            copy(backend, tensor, values.ctypes.data, 0, values.nbytes)

    def _switch(self, graph: Graph) -> None:
        ggml.backend_sched_reset(self._handle)
        self.graph, self._live = graph, None
