"""Allocates and computes graphs, through `ggml_backend_sched`. One graph is live at a time."""

import ctypes
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from denoised.errors import GenerationFailed, OutOfMemory
from denoised.host.footprint import Bytes
from denoised.runtime.devices import Device, cpu
from denoised.runtime.expert_uploads import upload_chosen_experts
from denoised.runtime.fused import PLAIN, FusedOperations
from denoised.runtime.ggml import F32, I32, Tensor, ggml, header
from denoised.runtime.ggml_log import take_error
from denoised.runtime.graph import Graph
from denoised.runtime.kernels import Kernels
from denoised.runtime.placement import Placement

Built = TypeVar("Built")
# Each input tensor, and a function that gives its values.
Inputs = Iterable[tuple[Tensor, Callable[[], NDArray[Any]]]]

# How many graphs a runner keeps.
KEPT_ON_CPU = 16
KEPT_ON_GPU = 32

_OUTPUT_TYPES = {F32: np.float32, I32: np.int32}


def fused_operations(gpus: Sequence[Device], kernels: Kernels | None) -> FusedOperations:
    """Returns the table for a graph's devices. A GPU's back end fuses the plain forms itself."""
    if kernels and not gpus:
        return kernels.fused
    return PLAIN


class GgmlBackends:
    """ggml's back end for each GPU in use, and for the CPU."""

    def __init__(self, placement: Placement, threads: int, kernels: Kernels | None = None) -> None:
        self.kernels = kernels
        self.handles = {device: device.open(threads) for device in [*placement.gpus, cpu()]}
        self.uploads = placement.uploads_host_layers
        self._threads = threads
        self._abort_callback: object = None

    def configure(self, threads: int, abort_callback: object) -> None:
        """Sets how the CPU computes the next graphs."""
        if threads == self._threads and abort_callback is self._abort_callback:
            return
        self._threads = threads
        self._abort_callback = abort_callback
        cpu().set_threads(self.handles[cpu()], threads)
        cpu().set_abort_callback(self.handles[cpu()], abort_callback)

    def free(self) -> None:
        for handle in self.handles.values():
            ggml.backend_free(handle)


class _KeptGraph(NamedTuple):
    graph: Graph
    unallocated: bytes  # a snapshot from before its first allocation
    built: Any  # what the function that built it returned


class GraphRunner:
    """Owns one compute buffer, and keeps the last few graphs that ran in it."""

    def __init__(self, backends: GgmlBackends, devices: Sequence[Device], capacity: int) -> None:
        """Inputs go to the first device. Runners with the same back ends share workspaces."""
        self.gpus = [device for device in dict.fromkeys(devices) if device.is_gpu]
        self.input_backend = backends.handles[devices[0]]
        self._devices = [*self.gpus, cpu()]
        self._backends = [backends.handles[device] for device in self._devices]
        self._capacity = capacity
        self._uploads = backends.uploads
        self._fused = fused_operations(self.gpus, backends.kernels)
        self._handle = self._new_handle()
        self._kept = LRUCache[Hashable, _KeptGraph](KEPT_ON_GPU if self.gpus else KEPT_ON_CPU)
        self._live_key: Hashable = None
        self._queued: list[tuple[Tensor, NDArray[Any]]] = []  # kept until the GPU has read them
        self.graph = Graph(1, self._fused)

    def new_graph(self) -> Graph:
        """Replaces the live graph with an empty one."""
        self._switch(Graph(self._capacity, self._fused))
        return self.graph

    def prepare(self, key: Hashable, build: Callable[[Graph], Built]) -> Built:
        """Makes the graph of this key live and allocated, and builds it unless it is kept."""
        if key != self._live_key:
            self._make_live(key, build)
        built: Built = self._kept[key].built
        return built

    def measure(self) -> Bytes:
        """Returns the size of the live graph's compute buffer. The runner then cannot compute."""
        sizes = (ctypes.c_size_t * len(self._devices))()
        ggml.backend_sched_reserve_size(self._handle, self.graph.handle, sizes)
        return Bytes({device.name: size for device, size in zip(self._devices, sizes, strict=True)})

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

    def take_pages(self) -> None:
        """Clears the host's compute buffer, as the OS gives pages only once they are written."""
        host_buffer = header(self._allocate_probe()).buffer
        ggml.backend_buffer_clear(host_buffer, 0)

    def compute(self, inputs: Inputs, outputs: Sequence[Tensor] = ()) -> list[NDArray[Any]]:
        self.start(inputs)
        return self.finish(outputs)

    def start(self, inputs: Inputs) -> None:
        """Queues the inputs and the graph. A GPU then computes while the caller goes on.

        Every input that the graph uses must be given: the allocator may have written over any.
        """
        # An input that no node reads has no buffer.
        self._queued = [
            (tensor, np.ascontiguousarray(values()))
            for tensor, values in inputs
            if header(tensor).buffer
        ]
        self._queue(ggml.backend_tensor_set_async, self._queued)
        status = ggml.backend_sched_graph_compute_async(self._handle, self.graph.handle)
        if status:
            self.finish()
            raise GenerationFailed(f"the device failed a step with status {status}")

    def finish(self, outputs: Sequence[Tensor] = ()) -> list[NDArray[Any]]:
        """Waits for the graph, and returns these F32 or I32 outputs."""
        results = [
            np.empty(ggml.nbytes(tensor) // 4, _OUTPUT_TYPES[header(tensor).type])
            for tensor in outputs
        ]
        self._queue(ggml.backend_tensor_get_async, zip(outputs, results, strict=True))
        ggml.backend_sched_synchronize(self._handle)
        self._queued = []
        return results

    def free(self) -> None:
        ggml.backend_sched_free(self._handle)
        self._kept.clear()

    def _make_live(self, key: Hashable, build: Callable[[Graph], object]) -> None:
        if self.gpus:
            # ggml lays a graph out like the one before if it can. CUDA replays a graph only at the
            # addresses that it had last time, so each must get a layout of its own.
            self._allocate_probe()
        kept = self._kept.get(key)
        if kept:
            self._switch(kept.graph)
            kept.graph.restore(kept.unallocated)
            self.allocate()
        else:
            graph = self.new_graph()
            built = build(graph)
            kept = _KeptGraph(graph, graph.snapshot(), built)
            self.allocate()
            self._kept[key] = kept
        self._live_key = key

    def _new_handle(self) -> int:
        count = len(self._backends)
        backends = (ctypes.c_void_p * count)(*self._backends)
        buffer_types = None  # each back end's default
        is_pipelined = False
        handle = ggml.backend_sched_new(
            backends, buffer_types, count, self._capacity, is_pipelined, self._uploads
        )
        if self._uploads:
            ggml.backend_sched_set_copy_callback(handle, upload_chosen_experts, None)
        return int(handle)

    def _place(self) -> None:
        if not self.gpus:
            return
        for tensor in self.graph.on_input_device:
            ggml.backend_sched_set_tensor_backend(self._handle, tensor, self.input_backend)
        cpu_backend = self._backends[-1]
        for tensor in self.graph.on_cpu:  # an RPC device claims that it supports these too
            ggml.backend_sched_set_tensor_backend(self._handle, tensor, cpu_backend)

    def _allocate_probe(self) -> Tensor:
        """Makes a graph of one node live, and returns its input, which is on the host."""
        graph = Graph(4, self._fused)
        self._switch(graph)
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
        self.graph = graph
        self._live_key = None
