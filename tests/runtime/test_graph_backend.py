"""Each optimisation of the graph back end against its plain path."""

from dataclasses import replace

import numpy as np
import pytest

from denoised.models import loading
from denoised.runtime import kernels
from denoised.runtime.devices import Device, cpu
from denoised.runtime.ggml import ggml
from denoised.steps.segment import Attention, Segment
from harness.backends import bidirectional, full_pass, loaded, logits_of, some_tokens
from harness.ggufs import gemma
from harness.ggufs.gemma_layout import Sizes
from harness.ggufs.tiny import masked_shapes, write_masked
from tests.support.kernels import each_attention
from tests.support.recorded import RANDOM_CANVAS


@each_attention
def test_a_cached_step_equals_a_full_pass_while_no_token_has_changed(tiny_file, options):
    tokens = some_tokens(50)
    with loaded(tiny_file, **options) as (backend, context):
        full = logits_of(backend, context, bidirectional(tokens))
        cached = logits_of(backend, context, bidirectional(tokens[20:29], 20, 50))
    assert np.abs(cached - full[20:29]).max() < 0.02


def test_with_one_layer_a_cached_step_equals_a_full_pass_whatever_changed_in_the_block(tmp_path):
    later = {name: None for name in masked_shapes("llada", 320) if name[:6] in ("blk.1.", "blk.2.")}
    path = write_masked(tmp_path / "m.gguf", shapes=later, keys={"llada.block_count": 1})
    before, after = some_tokens(50), some_tokens(50)
    after[20:29] = some_tokens(9, seed=2)
    with loaded(path) as (backend, context):
        stale = logits_of(backend, context, bidirectional(before))
        cached = logits_of(backend, context, bidirectional(after[20:29], 20, 50))
    assert np.abs(cached - full_pass(path, after)[20:29]).max() < 0.02
    assert np.abs(cached - stale[20:29]).max() > 1


def test_a_reused_graph_equals_a_new_one(tiny_file):
    first, second = some_tokens(30), some_tokens(30, seed=2)
    with loaded(tiny_file) as (backend, context):
        logits_of(backend, context, bidirectional(first))
        reused = logits_of(backend, context, bidirectional(second))
    assert np.array_equal(reused, full_pass(tiny_file, second))


def test_a_pass_without_outputs_leaves_no_graph_for_one_with_them(tiny_file):
    first, second = some_tokens(30), some_tokens(30, seed=2)
    with loaded(tiny_file) as (backend, context):
        backend.run([(context, replace(bidirectional(first), outputs=first[:0]))])
        found = logits_of(backend, context, bidirectional(second))
    assert np.array_equal(found, full_pass(tiny_file, second))


def mapped_share(path, **options):
    with loaded(path, **options) as (backend, _):
        footprint = backend.footprint(256)
    return footprint.mapped / footprint.weights.total()


@pytest.fixture
def repacking(monkeypatch):
    """Where AMX crashes nothing is repacked, so these tests take ggml's other layout."""
    offered = cpu().repacking_buffer_types()
    types = [each for each in offered if ggml.backend_buft_name(each) != b"AMX"]
    if not types:
        pytest.skip("this build of ggml repacks nothing")
    monkeypatch.setattr(Device, "repacking_buffer_types", lambda _: types)
    monkeypatch.setattr(loading, "amx_is_broken", lambda: False)
    monkeypatch.setattr(kernels, "available", dict)


def test_repacked_weights_equal_mapped_ones(tmp_path, repacking):
    path = write_masked(tmp_path / "m.gguf", quants=["Q4_0"])
    assert mapped_share(path) < 0.5 < mapped_share(path, repack=False)
    repacked, mapped = (full_pass(path, some_tokens(30), repack=each) for each in (True, False))
    assert np.median((repacked - mapped).std(axis=1) / mapped.std(axis=1)) < 0.03


def test_a_canvas_models_weights_stay_mapped_unless_asked(tmp_path, repacking):
    sizes = Sizes(512, width=256, inner=64, sliding=(True, False), heads=8, experts=8)
    gemma.write(path := tmp_path / "m.gguf", replace(sizes, expert_inner=32))
    assert mapped_share(path) == mapped_share(path, repack=False) > mapped_share(path, repack=True)


def test_weights_that_are_not_repacked_stay_mapped(tiny_file):
    with loaded(tiny_file, repack=False) as (backend, _):
        footprint = backend.footprint(256)
    assert footprint.mapped == footprint.weights.total() > 0.95 * tiny_file.stat().st_size


def canvas_step(tokens, start):
    return Segment(
        tokens=tokens,
        start=start,
        kv_length=start + len(tokens),
        attention=Attention.CANVAS,
        outputs=np.arange(len(tokens), dtype=np.int32),
    )


@pytest.mark.parametrize("canvas", [False, True])
def test_requests_that_share_a_step_get_what_each_would_alone(tiny_file, canvas):
    first, second = some_tokens(20, 288), some_tokens(9, 288, seed=2)
    if canvas:  # one is encoded while the other is denoised
        encoding = Segment(
            tokens=first,
            start=0,
            kv_length=20,
            attention=Attention.CAUSAL,
            outputs=np.empty(0, np.int32),
        )
        steps = [
            (encoding, canvas_step(second, 0)),
            (canvas_step(first[:12], 20), canvas_step(second, 0)),
        ]
    else:
        steps = [
            (bidirectional(first), bidirectional(second)),
            (bidirectional(first[4:8], 4, 20), bidirectional(second)),
        ]

    def last_logits(together):
        with loaded(RANDOM_CANVAS if canvas else tiny_file) as (backend, context):
            other = backend.new_contexts(1, 256)[0]
            for work in (list(zip((context, other), step, strict=True)) for step in steps):
                outputs = backend.run(work) if together else (backend.run([w])[0] for w in work)
                found = [
                    out.logits(segment.outputs)
                    for out, (_, segment) in zip(outputs, work, strict=True)
                    if len(segment.outputs)
                ]
            other.free()
        return np.concatenate(found)

    assert np.abs(last_logits(True) - last_logits(False)).max() < 0.02


def test_kept_graphs_equal_new_ones_in_any_order(tiny_file):
    lengths = [5, 9, 5, *range(10, 22), 9, 21, 5]
    expected = {count: full_pass(tiny_file, some_tokens(count)) for count in set(lengths)}
    with loaded(tiny_file) as (backend, context):
        for count in lengths:
            found = logits_of(backend, context, bidirectional(some_tokens(count)))
            assert np.abs(found - expected[count]).max() < 1e-4


def test_a_last_layer_of_few_rows_equals_one_of_all(tiny_file):
    tokens, few = some_tokens(100), np.array([3, 50, 99], np.int32)
    with loaded(tiny_file) as (backend, context):
        found = logits_of(
            backend,
            context,
            Segment(
                tokens=tokens,
                start=0,
                kv_length=100,
                attention=Attention.BIDIRECTIONAL,
                outputs=few,
            ),
        )
    assert np.abs(found - full_pass(tiny_file, tokens)[few]).max() < 0.02


@pytest.mark.parametrize("outputs", [3, 100])
def test_a_pass_in_parts_equals_a_whole_one_whatever_runs_between(tiny_file, outputs):
    tokens = some_tokens(100)
    segment = replace(bidirectional(tokens), outputs=np.arange(outputs, dtype=np.int32))
    with loaded(tiny_file) as (backend, context):
        other, whole = backend.new_contexts(1, 256)[0], logits_of(backend, context, segment)
        for between in (
            lambda: None,
            lambda: logits_of(backend, other, bidirectional(tokens[::-1].copy())),
            lambda: backend.run_layers(other, bidirectional(tokens[:50]), range(1)),
            lambda: (backend.reserve(512), backend.reserve(256)),
        ):
            context.clear()
            for layer in range(backend.layers):
                between()
                output = backend.run_layers(context, segment, range(layer, layer + 1))
            assert np.array_equal(output.logits(segment.outputs), whole)
        other.free()
    assert backend.layers == 3
