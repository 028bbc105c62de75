"""One product of weights, by our kernels or by ggml's, outside any model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gguf
from numpy.typing import NDArray

from denoised.runtime.devices import cpu
from denoised.runtime.ggml import F32, I32
from denoised.runtime.graph import Graph, Matrix
from denoised.runtime.kernels import Kernels, PackedMatrix
from denoised.runtime.placement import Placement
from denoised.runtime.runner import GgmlBackends, GraphRunner
from denoised.runtime.store import TensorStore, write

Array = NDArray[Any]


@contextmanager
def computing(
    threads: int, kernels: Kernels | None = None
) -> Iterator[Callable[..., Callable[..., Any]]]:
    """Yields a function that builds a graph over arrays, and returns a function that runs it."""
    backends = GgmlBackends(Placement(()), threads, kernels)
    runner = GraphRunner(backends, [cpu()], 64)

    def prepare(build: Callable[..., Any], *arrays: Array) -> Callable[..., Any]:
        g: Graph = runner.new_graph()
        tensors = [
            g.input(F32 if each.dtype.kind == "f" else I32, *each.shape[::-1]) for each in arrays
        ]
        result = g.output(build(g, *tensors))
        runner.allocate()
        inputs = [(tensor, each.view) for tensor, each in zip(tensors, arrays, strict=True)]
        return lambda read=True: (runner.compute(inputs, [result] * read) or [None])[0]

    try:
        yield prepare
    finally:
        runner.free()
        backends.free()


@contextmanager
def multiplying(
    kind: str, weights: Array, sizes: tuple[int, ...], kernels: Kernels | None, threads: int
) -> Iterator[Callable[..., Callable[..., Any]]]:
    """Yields a function that takes rows, and their experts if any, and prepares their product."""
    store, number = TensorStore(), int(gguf.GGMLQuantizationType[kind])
    packs = kernels is not None and kernels.has(number)
    tensor = store.new(cpu(), number, kernels.packed_shape(sizes) if packs else sizes)
    store.allocate(weights=True)
    if packs:
        kernels.pack(matrix := PackedMatrix(tensor, sizes[1], kernels), weights.ctypes.data)
    else:
        write((matrix := Matrix(tensor)).tensor, weights)
    try:
        with computing(threads, kernels) as prepare:
            yield lambda *arrays: prepare(matrix, *arrays)
    finally:
        store.free()
