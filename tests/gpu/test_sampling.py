"""The GPU's sampling graph against NumPy, at the published sizes of vocabulary."""

import numpy as np
import pytest

from denoised.runtime.ggml import F32
from denoised.runtime.placement import Placement
from denoised.runtime.runner import GgmlBackends, GraphRunner
from denoised.runtime.sampler_graph import SamplerGraph, SamplerShape
from denoised.runtime.store import TensorStore, write
from denoised.steps.sampling import Adjustment, SampleSpec, sample

SHAPES = [(1, 320), (33, 321), (3, 49152), (1, 126464), (2, 157184)]
SHAPES += [pytest.param(5, 262144, marks=pytest.mark.quick)]


def on_gpu(gpu, logits, spec):
    store, shares = TensorStore(), [(spec, slice(0, len(logits)))]
    held = store.new(gpu, F32, logits.shape[::-1])
    store.allocate()
    write(held, logits)
    backends = GgmlBackends(Placement((gpu,)), threads=1)
    runner = GraphRunner(backends, [gpu], 512)
    of = SamplerShape.of(shares, len(logits))
    graph = SamplerGraph(runner.new_graph(), held, of, None)
    runner.allocate()
    read = runner.compute(graph.inputs(shares), list(graph.outputs.values()))
    (found,) = graph.results(shares, read)
    runner.free()
    backends.free()
    store.free()
    return found


def logits_and_specs(rows, vocabulary):
    rng = np.random.default_rng(0)
    uniforms = rng.uniform(0.01, 0.99, rows).astype(np.float32)
    tokens = np.array([0, 7, vocabulary - 1], np.int32)
    change = Adjustment(
        tokens=tokens, bias=np.float32([-100, 20, 19]), repetition=np.float32([1, 1.3, 1])
    )
    return 4 * rng.standard_normal((rows, vocabulary), np.float32), [
        SampleSpec(confidence=True),
        SampleSpec(temperature=0.6, uniforms=uniforms, confidence=True, entropy=True),
        SampleSpec(temperature=1.0, uniforms=uniforms, confidence=True, candidates=5),
        SampleSpec(
            temperature=0.7,
            uniforms=uniforms,
            adjustment=change,
            confidence=True,
            entropy=True,
            candidates=256,
        ),
        SampleSpec(
            confidence=True, candidates=1, given=rng.integers(0, vocabulary, rows, np.int32)
        ),
    ]


@pytest.mark.parametrize(("rows", "vocabulary"), SHAPES)
def test_sampling_equals_numpys(gpu, rows, vocabulary):
    logits, specs = logits_and_specs(rows, vocabulary)
    for spec in specs:
        found, plain = on_gpu(gpu, logits, spec), sample(logits, spec)
        assert (found.best.tolist(), found.drawn.tolist()) == (
            plain.best.tolist(),
            plain.drawn.tolist(),
        )
        assert np.array_equal(np.sort(found.candidates), np.sort(plain.candidates))
        assert spec.given is None or np.array_equal(found.rank, plain.rank)
        for name in ("confidence", "probability", "entropy", "candidate_probability"):
            np.testing.assert_allclose(getattr(found, name), getattr(plain, name), 2e-3, 1e-5)


@pytest.mark.parametrize(("rows", "vocabulary"), SHAPES)
def test_a_row_of_nan_is_seen_and_spoils_no_other(gpu, rows, vocabulary):
    logits, specs = logits_and_specs(rows, vocabulary)
    logits[0] = np.nan
    for spec in specs:
        finite = np.isfinite(on_gpu(gpu, logits, spec).probability)
        assert finite.tolist() == [False] + [True] * (rows - 1)
