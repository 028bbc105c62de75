"""A GPU's padded steps, run on the CPU, against exact ones."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from denoised.runtime import attention, kernels
from denoised.runtime.groups import bucket, grouped
from denoised.runtime.placement import Placement
from denoised.runtime.runner import GraphRunner
from denoised.steps.arrays import every_row
from denoised.steps.segment import Attention, Segment
from harness.backends import bidirectional, loaded, some_tokens
from tests.support import mixes
from tests.support.recorded import RANDOM_CANVAS


@pytest.fixture(autouse=True)
def without_our_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "available", dict)


@pytest.fixture
def pad(monkeypatch):
    return lambda: monkeypatch.setattr(Placement, "all_on_gpus", True)


def worst_error(tmp_path, pad, canvas, seed, **options):
    path = mixes.write_with_nan_padding(tmp_path / "m.gguf", canvas)
    alone = mixes.logits_in_mixed_steps(path, canvas, seed, together=False, **options)
    pad()
    together = mixes.logits_in_mixed_steps(path, canvas, seed, together=True, **options)
    assert np.isfinite(np.concatenate(alone)).all()
    # Rounding may send a row to another expert, so each segment's median row counts.
    errors = [np.median(np.abs(a - b).max(axis=1)) for a, b in zip(alone, together, strict=True)]
    return np.max(errors)


@pytest.mark.parametrize(("seed", "flash"), [(0, "on"), (1, "on"), (2, "on"), (3, "off")])
@pytest.mark.parametrize("canvas", [False, True])
def test_no_request_sees_another_or_the_padding(tmp_path, pad, canvas, seed, flash):
    assert worst_error(tmp_path, pad, canvas, seed, flash_attn=flash) < 0.05


def test_the_comparison_notices_a_masked_key_of_another_request(tmp_path, pad, monkeypatch):
    def into_the_sick_slice(window, group):
        rows = plain(window, group)
        rows[:, -1] = mixes.SICK * mixes.TOKENS + 1000
        return rows

    plain = attention._key_rows
    monkeypatch.setattr(attention, "_key_rows", into_the_sick_slice)
    assert np.isnan(worst_error(tmp_path, pad, False, 0, flash_attn="off"))


def test_a_bucket_wastes_at_most_a_quarter_beyond_its_unit():
    assert all(n <= bucket(n, 32) < max(1.25 * n, n + 32) for n in range(1, 5000))
    assert len({bucket(n, 32) for n in range(1025, 2049)}) == 4


def test_a_cpu_computes_no_padding(tiny_file):
    with loaded(tiny_file) as (backend, context):
        _, shape = backend._buffers.group([(context, bidirectional(some_tokens(7)))], range(3))
    assert [(each.size, each.keys, each.masked) for each in shape.groups] == [(7, 7, False)]


def test_requests_that_join_leave_and_grow_build_no_new_graph(tiny_file, pad, monkeypatch):
    pad()
    rng, built, plain = np.random.default_rng(0), Counter(), GraphRunner.new_graph
    monkeypatch.setattr(GraphRunner, "new_graph", lambda self: built.update([self]) or plain(self))
    with loaded(tiny_file, 2048, max_concurrent=32) as (backend, _):
        contexts = backend.new_contexts(32, 256)
        built.clear()
        for _ in range(20):
            first, *others = (
                contexts[each] for each in rng.permutation(32)[: rng.integers(27, 33)]
            )
            work = [(first, bidirectional(some_tokens(rng.integers(130, 250))))]
            work += [
                (each, bidirectional(some_tokens(32), 9, int(rng.integers(50, 250))))
                for each in others
            ]
            assert backend.has_room(len(work), sum(len(segment.tokens) for _, segment in work))
            backend.run(work)
        assert built[backend._buffers.layers] == 1
        for context in contexts:
            context.free()


def test_a_graph_has_as_many_nodes_for_many_canvases_as_for_two(pad):
    pad()
    canvas = Segment(
        tokens=some_tokens(32, 288),
        start=0,
        kv_length=32,
        attention=Attention.CANVAS,
        outputs=every_row(32),
    )
    with loaded(RANDOM_CANVAS, max_concurrent=64) as (backend, _):
        contexts, nodes = backend.new_contexts(16, 256), []
        for count in (2, 8):
            work = [
                (c, replace(canvas, conditioned=c.slice_index % 2 == 0)) for c in contexts[:count]
            ]
            backend.run(work)
            nodes.append(len(list(backend._buffers.layers.graph.nodes())))
        for context in contexts:
            context.free()
    assert nodes[0] == nodes[1]


def test_no_group_outgrows_the_largest_step(tiny_file, pad):
    pad()
    rng = np.random.default_rng(0)
    with loaded(tiny_file) as (backend, _):
        contexts = backend.new_contexts(24, 2048)
        for _ in range(300):
            counts = rng.choice([1, 32, 64, 65, 300, 1100], 24)
            counts = counts[: (counts.cumsum() <= 2048).sum()]
            segments = (
                bidirectional(some_tokens(n), 0, int(rng.integers(n, 2049))) for n in counts
            )
            work = list(zip(rng.permutation(contexts), segments, strict=False))
            groups = grouped(work, pads=True, most_rows=2048, most_keys=2048)
            members = sorted(each.index_in_work for group in groups for each in group.members)
            assert members == list(range(len(work)))
            assert sum(group.shape.size for group in groups) <= 2048
            for shape in (group.shape for group in groups):
                assert (
                    shape.streams * max(shape.rows, shape.keys * (shape.first_slice is None))
                    <= 2048
                )
        for context in contexts:
            context.free()
