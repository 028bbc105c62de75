"""Our CPU kernels against ggml's, for each type and each instruction set that this machine has."""

import platform
from dataclasses import replace

import gguf
import numpy as np
import pytest

from denoised.errors import StartupError
from denoised.models.loading import plan_backend
from denoised.runtime import kernels
from denoised.runtime.graph import Graph
from denoised.settings import Settings
from denoised.steps.segment import Attention
from harness.backends import bidirectional, loaded, logits_of, some_tokens
from harness.ggufs import gemma
from harness.ggufs.gemma import SCALES, random_values
from harness.ggufs.gemma_layout import Sizes
from harness.ggufs.tiny import write_masked
from harness.products import computing, multiplying
from tests.support.kernels import OURS, each_set

each_type = pytest.mark.parametrize("kind", SCALES)


def block_of(kind):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]


def product(kind, weights, sizes, own, *arrays, threads=1):
    with multiplying(kind, weights, sizes, own, threads) as multiply:
        return multiply(*arrays)().reshape(-1, sizes[1])


def assert_equals_ggmls(kind, weights, sizes, ours, *arrays, threads=1):
    found = product(kind, weights, sizes, ours, *arrays, threads=threads)
    expected = product(kind, weights, sizes, None, *arrays)
    # ggml keeps the scale of 32 activations in F16, and may round a near tie the other way.
    assert np.abs(found - expected).max() <= 2e-3 * np.abs(expected).max()
    assert np.array_equal(found, product(kind, weights, sizes, ours, *arrays))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="we have kernels only for x86-64")
def test_they_were_built():
    assert "avx2" in OURS


@each_set
@each_type
def test_dense_products_of_ragged_shapes(ours, kind):
    rng = np.random.default_rng(0)
    for rows in (1, 2, 3, 4, 7, 13, 257, 530):
        sizes = (
            block_of(kind) * int(rng.integers(1, 768 // block_of(kind) + 1)),
            int(rng.integers(9, 200)),
        )
        x = rng.standard_normal((rows, sizes[0]), np.float32) * rng.lognormal(size=sizes[0]).astype(
            np.float32
        )
        weights = random_values(rng, "", kind, *sizes)
        assert_equals_ggmls(kind, weights, sizes, ours, x, threads=int(rng.integers(1, 4)))


@each_set
@each_type
def test_experts_with_no_rows_and_with_many(ours, kind):
    rng = np.random.default_rng(1)
    for rows, used, own_inputs in (
        (1, 3, False),
        (5, 1, False),
        (9, 2, True),
        (400, 4, True),
        (400, 4, False),
    ):
        sizes = 256 + block_of(kind), int(rng.integers(9, 150)), 9
        chosen = np.array(
            [rng.choice([0, 2, 3, 7, 8], used, replace=False) for _ in range(rows)], np.int32
        )
        x = rng.standard_normal((rows, used if own_inputs else 1, sizes[0]), np.float32)
        weights = random_values(rng, "", kind, *sizes)
        assert_equals_ggmls(kind, weights, sizes, ours, x, chosen, threads=int(rng.integers(1, 4)))


@each_set
@each_type
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_quants_overflow_nothing(ours, kind, byte):
    """The reference is the dequantised weights, as these inputs lose nothing to rounding."""
    usual = random_values(np.random.default_rng(0), "", kind, 512, 16)
    weights = np.full_like(usual, byte)
    for at in SCALES[kind]:
        weights[:, at : at + 2] = usual[:, at : at + 2]
    x = np.float32([[1], [-1], [0], [1e30], [1e-20]]) * np.ones(512, np.float32)
    plain = gguf.dequantize(weights.reshape(16, -1), gguf.GGMLQuantizationType[kind])
    np.testing.assert_allclose(product(kind, weights, (512, 16), ours, x), x @ plain.T, rtol=1e-4)


@each_set
@each_type
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_is_seen_and_spoils_no_other(ours, kind, bad):
    rng = np.random.default_rng(0)
    weights, x = random_values(rng, "", kind, 512, 70), rng.standard_normal((6, 512), np.float32)
    healthy = product(kind, weights, (512, 70), ours, x)
    x[2, 300] = bad
    found = product(kind, weights, (512, 70), ours, x)
    assert not np.isfinite(found[2]).any()
    assert np.array_equal(np.delete(found, 2, 0), np.delete(healthy, 2, 0))


@each_set
def test_gated_gelu(ours):
    """ggml looks it up in a table of F16, so the reference is the formula."""
    x = 4 * np.random.default_rng(0).standard_normal((5, 3, 2 * 77), np.float32)
    x.flat[:4] = np.nan, 1e9, -1e9, 0
    gates, others = np.split(x.astype(np.float64), 2, axis=-1)
    gelu = gates / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gates + 0.044715 * gates**3)))
    with computing(3, ours) as fused, computing(1) as plain:
        found, ggmls = (prepare(Graph.geglu_halves, x)() for prepare in (fused, plain))
    np.testing.assert_allclose(found, (gelu * others).ravel(), 1e-5, 1e-5)
    np.testing.assert_allclose(found, ggmls, 1e-2, 1e-2)


@each_set
@pytest.mark.parametrize("kind", [*SCALES, "F32", "F16", "BF16"])
@pytest.mark.parametrize("experts", [0, 5])
def test_a_rows_product_does_not_depend_on_the_other_rows_or_the_threads(ours, kind, experts):
    rng, sizes = np.random.default_rng(0), (1280, 50, experts or 1)
    weights = random_values(rng, "", kind, *sizes) if kind in SCALES else floats(rng, kind, sizes)
    arrays = [rng.standard_normal((300, 1280), np.float32)]
    if experts:
        arrays = [arrays[0][:, None], rng.integers(0, experts, (300, 2), np.int32)]
    whole = product(kind, weights, sizes, ours, *arrays, threads=3).reshape(300, -1)
    for count in range(1, 10):
        rows = slice(7 * count, 8 * count)
        found = product(kind, weights, sizes, ours, *(array[rows] for array in arrays))
        assert np.array_equal(found.reshape(count, -1), whole[rows])


def floats(rng, kind, sizes):
    values = rng.standard_normal(sizes[::-1], np.float32)
    return gguf.quantize(values, gguf.GGMLQuantizationType[kind])


@each_set
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_products_of_floats(ours, kind):
    rng = np.random.default_rng(0)
    # The last has more pairs of a row and an expert than are sorted at once.
    for rows, inputs, outputs in (1, 16, 1), (7, 2064, 37), (258, 48, 13), (3000, 32, 5):
        sizes = inputs, outputs, 4
        weights = floats(rng, kind, sizes)
        plain = gguf.dequantize(weights, gguf.GGMLQuantizationType[kind]).astype(np.float64)
        x = rng.standard_normal((rows, 3, inputs), np.float32)
        chosen = rng.integers(0, 4, (rows, 3), np.int32)
        found = product(kind, weights, sizes, ours, x, chosen, threads=3)
        expected = (plain[chosen] @ x[..., None]).reshape(-1, outputs)
        np.testing.assert_allclose(found, expected, atol=1e-4)
        dense = product(kind, weights[0], sizes[:2], ours, x[:, 0], threads=2)
        np.testing.assert_allclose(dense, x[:, 0] @ plain[0].T, atol=1e-4)


def write_quantised(path, family):
    if family != "diffusion-gemma":
        return write_masked(path, family, quants=["Q8_0", "Q4_0", "Q5_0"])
    sizes = Sizes(512, 4096, 16, 256, 96, (True, False), 16, 2, 1, global_kv_heads=1)
    gemma.write(path, replace(sizes, experts=16, expert_inner=96))
    return path


@each_set
@pytest.mark.parametrize("family", ["llada", "rnd1", "diffusion-gemma"])
def test_a_models_logits_and_memory(tmp_path, ours, family):
    path, found = write_quantised(tmp_path / "m.gguf", family), {}
    segment = bidirectional(some_tokens(30))
    if family == "diffusion-gemma":
        segment = replace(segment, attention=Attention.CANVAS)
    for options in ({"cpu_kernels": ours.name}, {"repack": False, "cpu_kernels": "ggml"}):
        with loaded(path, **options) as (backend, context):
            found[backend.kernels] = logits_of(backend, context, segment), backend.footprint(256)
    (logits, packed), (plain, mapped) = found[ours.name], found["ggml"]
    assert np.median((logits - plain).std(axis=1) / plain.std(axis=1)) < 0.03
    assert packed.mapped < packed.weights.total() / 2 and mapped.mapped == mapped.weights.total()
    assert packed.weights.total() < 1.1 * mapped.weights.total()


def test_kernels_that_cannot_run_are_refused_by_name(tiny_file, monkeypatch):
    monkeypatch.setattr(kernels, "available", dict)
    with pytest.raises(StartupError, match=r"--cpu-kernels: .*avx2.*one of: ggml"):
        plan_backend(tiny_file, Settings(cpu_kernels="avx2"))


@each_set
def test_a_model_that_is_given_less_than_its_size_stays_mapped(tmp_path, ours):
    path = write_masked(tmp_path / "m.gguf", quants=["Q8_0"], vocabulary=16_000)
    for megabytes, stays_mapped in (1, True), (3, False):
        with loaded(path, cpu_kernels=ours.name, model_memory_mb=megabytes) as (backend, _):
            sizes = backend.footprint(256)
            assert (sizes.mapped == sizes.weights.total()) == stays_mapped
