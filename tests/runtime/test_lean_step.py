"""What a GPU is asked to do in a step of DiffusionGemma. The CUDA dry run counts its kernels."""

from collections import Counter
from math import prod

import numpy as np
import pytest

from denoised.models.loading import plan_backend
from denoised.runtime.devices import imagined_gpus
from denoised.runtime.ggml import F32, I64, ggml, header, shape
from denoised.runtime.sampler_graph import SamplerGraph, SamplerShape
from denoised.settings import Settings
from denoised.steps.sampling import SampleSpec, sample
from harness.products import running

VIEWS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")


@pytest.fixture(scope="module")
def buffers(published_file):
    gpus = imagined_gpus([80 << 30])
    backend = plan_backend(published_file("DiffusionGemma"), Settings(max_concurrent=1), gpus=gpus)
    with backend._unallocated_buffers(512) as buffers:
        yield buffers
    backend.free()


def name_of(node):
    return ggml.op_desc(node).decode()


def test_products_of_the_same_rows_are_joined_and_keys_are_stored_as_cuda_fuses(buffers):
    with buffers._largest_graphs():
        nodes = list(buffers.layers.graph.nodes())
        names = [name_of(node) for node in nodes]
        indices = {header(header(n).src[1]).type for n in nodes if name_of(n) == "SET_ROWS"}
    # A layer has QKV, the output, two dense products and the router. 13 have a wider type for V.
    assert Counter(names)["MUL_MAT"] == 30 * 5 + 13 + 2
    assert " ".join(names).count("RMS_NORM MUL ROPE VIEW SET_ROWS") == 30
    assert indices == {I64}


@pytest.mark.parametrize(
    ("asked", "passes"),
    [({}, 5), ({"candidates": 1}, 5), ({"candidates": 20, "confidence": True}, 6)],
    ids=["plain", "live canvas", "logprobs"],
)
def test_the_sampler_passes_over_the_logits_only_a_few_times(buffers, asked, passes):
    uniforms = np.zeros(256, np.float32)
    spec = SampleSpec(
        temperature=0.6, uniforms=uniforms, entropy=True, soft_embeddings="likeliest", **asked
    )
    assert buffers.head.chunk_rows == 256
    g = buffers.head.runner.new_graph()
    logits = g.input(F32, 262144, 256)
    SamplerGraph(g, logits, SamplerShape.of([(spec, slice(0, 256))], 256), buffers.head._table)
    readers = [
        name_of(node)
        for node in g.nodes()
        if name_of(node) not in (*VIEWS, "GET_ROWS")
        and prod(shape(header(node).src[0])) == prod(shape(logits))
    ]
    assert len(readers) == passes, readers


@pytest.mark.parametrize("vocabulary", [321, 49280, 126464, 262144])
@pytest.mark.parametrize("spread", [0.1, 4, 30])
def test_sampling_by_blocks_equals_numpys(vocabulary, spread):
    rng = np.random.default_rng(0)
    logits = spread * rng.standard_normal((3, vocabulary), np.float32)
    logits[1, 100:140] += 6 * spread  # the likeliest tokens share a block
    logits[2, vocabulary // 2 :] = -1e9
    spec = SampleSpec(
        temperature=0.4,
        uniforms=rng.random(3, np.float32),
        confidence=True,
        entropy=True,
        candidates=20,
    )
    shares = [(spec, slice(0, 3))]
    with running(2) as runner:
        g = runner.new_graph()
        given = g.input(F32, vocabulary, 3)
        graph = SamplerGraph(g, given, SamplerShape.of(shares, 3), None)
        runner.allocate()
        inputs = [(given, logits.view), *graph.inputs(shares)]
        (found,) = graph.results(shares, runner.compute(inputs, list(graph.outputs.values())))
    plain = sample(logits, spec)
    for name in vars(plain).keys() - {"rank"}:
        rtol = 0 if name in ("best", "drawn", "candidates") else 1e-4
        np.testing.assert_allclose(vars(found)[name], vars(plain)[name], rtol, 2e-6, err_msg=name)
