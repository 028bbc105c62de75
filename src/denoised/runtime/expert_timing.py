"""Times one layer of experts that are in host memory, uploaded to a GPU or computed by the CPU."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from denoised.runtime.ggml import F32, I32
from denoised.runtime.gguf_file import GgufFile
from denoised.runtime.graph import Matrix
from denoised.runtime.placement import Placement, layer_of
from denoised.runtime.runner import GgmlBackends, GraphRunner, Inputs
from denoised.runtime.weights import HostLayout, Weights
from denoised.steps.arrays import Ints

# With this, 256 rows that choose 8 of 128 experts reach 84 of them, as DiffusionGemma's do.
_SKEW = 8.6
_TRIES = 3  # the first also pays for what happens only once
_NODES = 32


def time_host_experts(
    file: GgufFile, placement: Placement, layout: HostLayout, *, threads: int, steps: Sequence[int]
) -> list[float]:
    """Takes the rows of some steps, and returns the seconds that the layer takes in each."""
    names = placement.host_experts(file)
    layer = layer_of(names[0])
    stacks = {name: file.tensors[name].shape[:3] for name in names if layer_of(name) == layer}
    used = file.required(f"{file.architecture}.expert_used_count")
    with ExitStack() as cleanup:
        weights = Weights(file, placement, layout)
        cleanup.callback(weights.free)
        matrices = {weights.matrix(name, layer, *sizes): sizes for name, sizes in stacks.items()}
        weights.load()
        backends = GgmlBackends(placement, threads)
        cleanup.callback(backends.free)
        runner = GraphRunner(backends, [placement.layers[layer]], _NODES)
        cleanup.callback(runner.free)
        return [
            sum(_seconds(runner, matrix, sizes, rows, used) for matrix, sizes in matrices.items())
            for rows in steps
        ]


def skewed_choices(experts: int, used: int, rows: int) -> Ints:
    """Returns each row's experts, of which some are far more popular, as under a trained router."""
    rng = np.random.default_rng(0)
    scores = rng.gumbel(size=(rows, experts)) - _SKEW * rng.permutation(experts) / experts
    return (-scores).argsort(axis=1)[:, :used].astype(np.int32)


def _seconds(
    runner: GraphRunner, matrix: Matrix, sizes: tuple[int, ...], rows: int, used: int
) -> float:
    inputs, _, experts = sizes
    g = runner.new_graph()
    x = g.input(F32, inputs, 1, rows)
    chosen = g.input(I32, used, rows)
    g.output(g.beside_inputs(g.relu(matrix(g, x, chosen))))  # the result must reach the GPU
    runner.allocate()
    values: Inputs = [
        (x, np.ones((rows, inputs), np.float32).view),
        (chosen, skewed_choices(experts, used, rows).view),
    ]
    times = []
    for _ in range(_TRIES):
        began = time.perf_counter()
        runner.compute(values)
        times.append(time.perf_counter() - began)
    return min(times)
