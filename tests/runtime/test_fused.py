"""Each entry of each device's table of fused operations, against its plain-ggml form."""

from dataclasses import fields, replace
from functools import partial

import numpy as np
import pytest

from denoised.runtime.devices import imagined_gpus
from denoised.runtime.fused import PLAIN, FusedOperations
from denoised.runtime.graph import Graph
from denoised.runtime.runner import fused_operations
from harness.products import computing
from tests.support.kernels import each_set

ENTRIES = [field.name for field in fields(FusedOperations)]
EXTREMES = np.nan, np.inf, -np.inf, 1e30, 0, -1e-5


class Case:
    """The shapes of an entry's tensors, in NumPy's order. `call` is its `Graph` method if None."""

    def __init__(self, *shapes, rtol=1e-4, atol=3e-6, extremes=EXTREMES, call=None):
        self.shapes = shapes
        self.rtol = rtol
        self.atol = atol
        self.extremes = extremes
        self.call = call


def with_two_experts_a_row(g, weights, x, scores):
    return g.project(weights, x, g.contiguous(g.columns(g.ranked(scores), 0, 2)))


# Long sums round by their order, and ggml looks GELU up in a table of F16.
PRODUCT = {"atol": 2e-4, "extremes": (np.nan, 0)}
GELU = {"rtol": 1e-2, "atol": 1e-2, "extremes": (np.nan, 1e9, -1e9, 0)}
CASES = {
    "project": [
        Case((37, 48), (5, 48), **PRODUCT),
        Case((37, 48), (5, 48), **PRODUCT, call=partial(Graph.project, in_f32=True)),
        Case((4, 37, 48), (5, 1, 48), (5, 4), **PRODUCT, call=with_two_experts_a_row),
        Case((37, 7), (5, 7), **PRODUCT),  # too narrow for our kernel
    ],
    "rms_norm": [
        Case((3, 5, 1003), call=lambda g, x: g.rms_norm(x, 1e-6)),
        Case((3, 5, 67), (67,), call=lambda g, x, weight: g.rms_norm(x, 1e-6, weight)),
    ],
    "geglu": [Case((5, 77), (5, 77), **GELU)],
    "geglu_halves": [Case((5, 3, 2 * 77), **GELU)],
    "soft_cap": [Case((5, 1003), call=lambda g, x: g.soft_cap(x, 3))],
    "sum_rows": [Case((3, 5, 1003)), Case((9, 2))],
    "scale_rows": [Case((5, 1003), (5, 1), (5, 1)), Case((2, 3, 7), (2, 1, 1), (2, 3, 1))],
    "weighted_sum": [Case((7, 3, 77), (7, 3, 1))],
    "weighted_sum_of_many": [Case((7, 32, 77), (7, 1, 32), atol=1e-4), Case((2, 5, 9), (2, 1, 5))],
}


def assert_equals_plain(kernels, entry):
    for case in CASES[entry]:
        rng = np.random.default_rng(0)
        first, *others = (4 * rng.standard_normal(shape, np.float32) for shape in case.shapes)
        first.flat[: len(case.extremes)] = case.extremes
        arrays = [first, *map(np.abs, others)]
        call = case.call or getattr(Graph, entry)
        with computing(3, kernels) as fused, computing(1) as plain:
            found = fused(call, *arrays)()
            expected = plain(call, *arrays)()
        np.testing.assert_allclose(found, expected, case.rtol, case.atol)


@each_set
@pytest.mark.parametrize("entry", ENTRIES)
def test_each_entry_equals_its_plain_form(ours, entry):
    assert_equals_plain(ours, entry)


@each_set
@pytest.mark.parametrize("entry", ENTRIES)
def test_the_comparison_notices_a_wrong_entry(ours, entry, monkeypatch):
    right = getattr(ours.fused, entry)

    def wrong(g, *arguments):
        return g.scale(right(g, *arguments), 1.1)

    monkeypatch.setattr(ours, "fused", replace(ours.fused, **{entry: wrong}))
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_equals_plain(ours, entry)


@each_set
def test_only_a_graph_on_the_cpu_takes_our_kernels(ours):
    assert fused_operations([], ours) is ours.fused
    assert fused_operations([], None) is PLAIN
    assert fused_operations(imagined_gpus([1 << 30]), ours) is PLAIN
