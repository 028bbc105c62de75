"""One product of weights, by our kernels or by ggml's, outside any model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gguf
from numpy.typing import NDArray

from denoised.runtime.devices import cpu
from denoised.runtime.ggml import F32, I32, Tensor
from denoised.runtime.graph import Graph, Matrix
from denoised.runtime.kernels import Kernels, PackedMatrix
from denoised.runtime.placement import Placement
from denoised.runtime.runner import GgmlBackends, GraphRunner
from denoised.runtime.store import TensorStore, write

Array = NDArray[Any]


@contextmanager
def running(threads: int, kernels: Kernels | None = None) -> Iterator[GraphRunner]:
    backends = GgmlBackends(Placement(()), threads, kernels)
    runner = GraphRunner(backends, [cpu()], capacity=512)
    try:
        yield runner
    finally:
        runner.free()
        backends.free()


@contextmanager
def computing(
    threads: int, kernels: Kernels | None = None
) -> Iterator[Callable[..., Callable[..., Any]]]:
    """Yields a function that builds a graph over arrays, and returns a function that runs it."""

    def prepare(build: Callable[..., Any], *arrays: Array) -> Callable[..., Any]:
        g = runner.new_graph()
        tensors = [_input_for(g, array) for array in arrays]
        result = g.output(build(g, *tensors))
        runner.allocate()
        inputs = [(tensor, array.view) for tensor, array in zip(tensors, arrays, strict=True)]

        def run(read: bool = True) -> Array | None:
            if read:
                return runner.compute(inputs, [result])[0]
            runner.compute(inputs)
            return None

        return run

    with running(threads, kernels) as runner:
        yield prepare


@contextmanager
def multiplying(
    kind: str, weights: Array, sizes: tuple[int, ...], kernels: Kernels | None, threads: int
) -> Iterator[Callable[..., Callable[..., Any]]]:
    """Yields a function that takes rows, and their experts if any, and prepares their product."""
    store = TensorStore()
    ggml_type = int(gguf.GGMLQuantizationType[kind])
    packs = kernels is not None and kernels.has(ggml_type)
    tensor = store.new(cpu(), ggml_type, kernels.packed_shape(sizes) if packs else sizes)
    store.allocate(weights=True)
    if packs:
        matrix = PackedMatrix(tensor, outputs=sizes[1], kernels=kernels)
        kernels.pack(matrix, weights.ctypes.data)
    else:
        matrix = Matrix(tensor)
        write(tensor, weights)
    try:
        with computing(threads, kernels) as prepare:
            yield lambda *arrays: prepare(matrix, *arrays)
    finally:
        store.free()


def _input_for(g: Graph, array: Array) -> Tensor:
    kind = F32 if array.dtype.kind == "f" else I32
    return g.input(kind, *array.shape[::-1])
