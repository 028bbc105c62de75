"""Our CPU kernels against ggml's, for each type and each instruction set that this machine has."""

import os
import platform
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from denoised.errors import StartupError
from denoised.models.loading import plan_backend
from denoised.runtime import kernels
from denoised.runtime.graph import Graph
from denoised.settings import Settings
from denoised.steps import Attention
from scripts.ggufs import gemma
from scripts.ggufs.gemma import SCALES, random_values
from scripts.ggufs.gemma_layout import Sizes
from scripts.ggufs.tiny import write_masked
from scripts.support.backends import bidirectional, loaded, logits_of, some_tokens
from scripts.support.products import computing, multiplying

# scripts/sanitise-kernels names another build.
OURS = kernels.available(Path(os.environ.get("KERNELS_FOLDER", kernels.FOLDER)))
each_set = pytest.mark.parametrize("ours", OURS.values(), ids=list(OURS))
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
@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        (Graph.tanh, [(5, 1003)]),
        (Graph.scale_rows, [(5, 1003), (5, 1)]),
        (Graph.scale_rows, [(1, 7), (1, 1), (1, 1)]),
        (Graph.weighted_sum, [(7, 3, 77), (7, 3, 1)]),
    ],
)
def test_operations_on_rows(ours, operation, shapes):
    rng = np.random.default_rng(0)
    arrays = [4 * rng.standard_normal(shape, np.float32) for shape in shapes]
    arrays[0].flat[:6] = np.nan, np.inf, -np.inf, 1e30, 0, -1e-5
    with computing(3, ours) as fused, computing(1) as plain:
        found, expected = (prepare(operation, *arrays)() for prepare in (fused, plain))
    np.testing.assert_allclose(found, expected, 1e-4, 3e-7)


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
    for options in ({"cpu_kernels": ours.name}, {"repack": False}):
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
    for megabytes, expected in (1, "ggml"), (3, ours.name):
        with loaded(path, cpu_kernels=ours.name, model_memory_mb=megabytes) as (backend, _):
            assert backend.kernels == expected
