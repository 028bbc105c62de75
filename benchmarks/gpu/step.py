"""Times one step of DiffusionGemma on a card, with no server and no file of weights to write."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu.serving import Row
from benchmarks.profile import watching
from denoised.models.loading import plan_backend
from denoised.runtime import weights
from denoised.runtime.devices import Device
from denoised.runtime.ggml import Tensor, ggml, header, shape
from denoised.runtime.gguf_file import StoredTensor
from denoised.runtime.graph_backend import GraphBackend
from denoised.settings import Settings
from denoised.steps.arrays import every_row
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Segment
from harness.ggufs.gemma import random_values

_CANVAS = 256
_CONTEXT = 1024
_WARMING_STEPS = 3  # CUDA replays a graph from its third run
_TIMED_STEPS = 20
_VIEWS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
# These are kernels of their own. What lies between two of them is timed as one, to stay fused.
_ALONE = (*_PRODUCTS, "FLASH_ATTN_EXT", "SOFT_MAX", "ARGMAX", "ARGSORT", "TOP_K", "GEGLU")


def time_step(sparse_file: Path, gpu: Device) -> Iterator[Row]:
    """One canvas of DiffusionGemma after a prefix of 256 tokens, with its sampling. The first line
    is the median of 20 steps. The others come from a step that waits after each kernel, or run of
    small kernels, so each includes that wait."""
    settings = Settings(device=[gpu.name], max_concurrent=1)
    backend = plan_backend(sparse_file, settings)
    assert isinstance(backend, GraphBackend)
    with ExitStack() as cleanup:
        cleanup.callback(backend.free)
        with mock.patch.object(weights._Mapping, "borrowed", _random_weights):
            backend.load()
        _random_bytes.cache_clear()
        backend.reserve(_CONTEXT)
        (context,) = backend.new_contexts(1, _CONTEXT)
        cleanup.callback(context.free)
        segment = _canvas(backend.footprint(_CANVAS).vocabulary_size)

        def step() -> float:
            began = time.perf_counter()
            backend.run([(context, segment)])
            return time.perf_counter() - began

        seconds = [step() for _ in range(_WARMING_STEPS + _TIMED_STEPS)][_WARMING_STEPS:]
        yield "Kernels", "Runs", "ms"
        yield "**The whole step**", 1, f"**{1000 * median(seconds):.2f}**"
        yield from _by_kernel(backend, step)


def _random_weights(_: object, stored: StoredTensor) -> AbstractContextManager[NDArray[np.uint8]]:
    return nullcontext(_random_bytes(stored.kind, stored.shape))


@cache
def _random_bytes(kind: int, sizes: tuple[int, ...]) -> NDArray[np.uint8]:
    """Tensors of one type and shape get the same values, so few have to be made."""
    name = ggml.type_name(kind).decode().upper()
    axes = [size for size in sizes if size > 1] or [1]
    return random_values(np.random.default_rng(0), "_norm", name, *axes)


def _canvas(vocabulary_size: int) -> Segment:
    rng = np.random.default_rng(0)
    spec = SampleSpec(
        temperature=0.6,
        uniforms=rng.uniform(0.01, 0.99, _CANVAS).astype(np.float32),
        entropy=True,
        soft_embeddings="likeliest",
    )
    return Segment(
        tokens=rng.integers(0, vocabulary_size, _CANVAS, np.int32),
        start=_CANVAS,
        kv_length=2 * _CANVAS,
        attention=Attention.CANVAS,
        outputs=every_row(_CANVAS),
        sampling=spec,
        conditioned=True,
    )


def _by_kernel(backend: GraphBackend, step: Callable[[], float]) -> Iterator[Row]:
    asked: list[Tensor] = []

    def note_order(node: Tensor, is_before: bool) -> bool:
        asked.append(node)
        return False

    with watching(backend, note_order):
        step()
    nodes = [node for node in asked if _operation(node) not in _VIEWS]
    ends = {node for pair in pairwise(nodes) if _operation(pair[1]) in _ALONE for node in pair}

    seconds = Counter[str]()
    runs = Counter[str]()
    pending: list[Tensor] = []
    began = 0.0

    def around(node: Tensor, is_before: bool) -> bool:
        nonlocal began
        if is_before:
            pending.append(node)
            began = time.perf_counter()
            return node in ends or node == nodes[-1]
        elapsed = time.perf_counter() - began
        seconds[_label(pending)] += elapsed
        runs[_label(pending)] += 1
        pending.clear()
        return True

    with watching(backend, around):
        for _ in range(_WARMING_STEPS):
            seconds.clear()
            runs.clear()
            step()
    for label, total in sorted(seconds.items(), key=lambda entry: -entry[1]):
        yield label, runs[label], f"{1000 * total:.2f}"


def _operation(node: Tensor) -> str:
    return str(ggml.op_desc(node).decode())


def _label(nodes: list[Tensor]) -> str:
    last = nodes[-1]
    if _operation(last) in _PRODUCTS:
        matrix = header(last).src[0]
        kind = ggml.type_name(header(matrix).type).decode()
        return f"{_operation(last)} of {kind}, {shape(matrix)[0]} x {shape(matrix)[1]}"
    names = dict.fromkeys(name for name in map(_operation, nodes) if name not in _VIEWS)
    return ", ".join(names)
