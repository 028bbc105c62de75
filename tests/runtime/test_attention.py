"""Our attention against a plain one in doubles, for each instruction set that this machine has."""

import ctypes
from contextlib import contextmanager
from dataclasses import astuple
from itertools import pairwise

import numpy as np
import pytest

from denoised.decoding.prefill import prefill
from denoised.decoding.prompt import Prompt
from denoised.runtime.attention_check import (
    Heads,
    attention_error,
    one_layer_storage,
    our_attention,
    plain_attention,
)
from denoised.runtime.kv_cache import BLOCK_TOKENS, CacheLayout, LayerCache
from denoised.runtime.packed_attention import (
    LayerParameters,
    packed_layout,
    partial_results,
    row_table,
)
from denoised.steps.arrays import every_row
from denoised.steps.segment import Attention, Segment
from tests.support.kernels import each_set

STEP_ROWS = 300


@contextmanager
def caches_for(ours, heads, window=0, slices=1):
    tokens, kv_heads, size = heads.keys.shape
    layer = LayerCache(heads=kv_heads, head_size=size, window=window)
    storage = one_layer_storage(ours, layer, tokens=tokens, step_rows=STEP_ROWS, slices=slices)
    try:
        yield storage.contexts()
    finally:
        storage.store.free()


def random_heads(rng, tokens, size=64, kv_heads=2, sharing=3):
    queries = rng.standard_normal((tokens, kv_heads * sharing, size), np.float32)
    return Heads(queries, *rng.standard_normal((2, tokens, kv_heads, size), np.float32))


def segment(start, end, attention=Attention.CAUSAL, kv_length=None, **rest):
    rows = every_row(end - start)
    return Segment(
        tokens=rows,
        start=start,
        kv_length=kv_length or end,
        attention=attention,
        outputs=rows,
        **rest,
    )


def run(ours, cache, heads, step, scale=None, threads=2):
    own = heads[step.start : step.start + len(step.tokens)]
    return our_attention(ours, [(cache, step)], own, scale or usual_scale(heads), threads)


def usual_scale(heads):
    return heads.keys.shape[-1] ** -0.5


def prefilled(ours, cache, heads, end=None, **options):
    chunks = prefill(Prompt(every_row(end or len(heads.keys))), 0, STEP_ROWS)
    return np.concatenate([run(ours, cache, heads, chunk, **options) for chunk in chunks])


def visible(step, row, window):
    """The rule for each kind of segment, written again so that the code is not its own judge."""
    position, end = step.start + row, step.kv_length
    if step.attention is Attention.CAUSAL:
        end = min(position - position % step.causal_block + step.causal_block, end)
    elif step.last_visible is not None:
        end = step.start + step.last_visible[row] + 1
    newest = position if step.attention is Attention.CAUSAL else step.start
    return slice(max(newest - window + 1, 0) if window else 0, end)


def some_step(rng, kind, tokens):
    rows = int(rng.choice([1, 2, 7, 33, 130, STEP_ROWS]))
    start = max(tokens - rows, 0)
    if kind == "bidirectional":
        start = int(rng.integers(0, start + 1))
        return segment(start, min(start + rows, tokens), Attention.BIDIRECTIONAL, tokens)
    if kind == "block":
        own = every_row(tokens - start)
        last_visible = np.where(own < rng.integers(0, len(own) + 1), own, own[-1])
        return segment(start, tokens, Attention.BLOCK, last_visible=last_visible)
    if kind == "canvas":
        return segment(start, tokens, Attention.CANVAS)
    return segment(start, tokens, causal_block=32 if kind == "causal blocks" else 1)


@each_set
@pytest.mark.parametrize("size", [16, 64, 80, 128, 256, 512])
@pytest.mark.parametrize(
    ("kind", "window"),
    [
        *((kind, 0) for kind in ("bidirectional", "causal", "causal blocks", "block", "canvas")),
        *((kind, window) for kind in ("causal", "canvas") for window in (5, 600)),
    ],
)
def test_every_kind_of_segment_is_near_plain_attention(ours, size, kind, window):
    rng = np.random.default_rng([size, window, len(kind)])
    for tokens in rng.integers(1, [20, 700, 2200]).tolist():
        heads = random_heads(rng, tokens, size, rng.integers(1, 3), rng.choice([1, 2, 7]))
        step = some_step(rng, kind, tokens)
        with caches_for(ours, heads, window) as (cache,):
            if known := tokens if kind == "bidirectional" else step.start:
                # One query for each KV head is enough to store the keys.
                stored = Heads(heads.keys, heads.keys, heads.values)
                prefilled(ours, cache, stored, known)
            found = run(ours, cache, heads, step, threads=int(rng.choice([1, 2, 5])))
        for row in {0, len(found) - 1, *rng.integers(0, len(found), 4).tolist()}:
            seen = visible(step, row, window)
            expected = plain_attention(heads, step.start + row, seen, usual_scale(heads))
            assert np.abs(found[row] - expected).max() < 1e-3 * np.abs(expected).max()


def extreme(name, rng):
    """Returns heads and a scale. Scores that are huge are exact, as rounding would decide them."""
    heads = random_heads(rng, 1300)
    queries, keys, values = heads.queries, heads.keys, heads.values
    positions = np.arange(1300, dtype=np.float32)[:, None, None]
    if name in ("rising scores", "falling scores", "all scores huge", "all scores far below zero"):
        queries[:], keys[:] = (
            1,
            {"rising scores": positions, "falling scores": -positions}.get(name, 1e4),
        )
        return heads, -1e6 if "below" in name else 1e6
    if name == "equal weights on the largest values":
        keys[:], values[:] = 0, 6e4
    elif name == "a sink":
        queries[..., 0], keys[..., 0], keys[0, :, 0] = 8, 0, 9
        values[0] *= 0.01
    elif name == "outlying channels":
        queries[..., 3], keys[..., 3], values[..., 5] = 4, keys[..., 3] + 60, 50
    elif name == "values of every size":
        values *= 10 ** rng.uniform(-12, 12, (1300, 2, 1)).astype(np.float32)
    elif name == "zeros":
        queries[::2], keys[::3], values[5:] = 0, 0, 0
    return heads, 0.125


@each_set
@pytest.mark.parametrize(
    "name",
    [
        "rising scores",
        "falling scores",
        "all scores huge",
        "all scores far below zero",
        "equal weights on the largest values",
        "a sink",
        "outlying channels",
        "values of every size",
        "zeros",
    ],
)
def test_extreme_numbers(ours, name):
    heads, scale = extreme(name, np.random.default_rng(0))
    if scale < 0:  # a model's scale is never negative
        heads, scale = Heads(-heads.queries, heads.keys, heads.values), -scale
    with caches_for(ours, heads) as (cache,):
        found = prefilled(ours, cache, heads, scale=scale)
    for position in 0, 1, 127, 128, 511, 512, 1299:
        expected = plain_attention(heads, position, slice(position + 1), scale)
        assert np.abs(found[position] - expected).max() <= 3e-3 * np.abs(expected).max()


@each_set
@pytest.mark.parametrize("window", [0, 700])
@pytest.mark.parametrize("seed", range(3))
def test_a_row_does_not_depend_on_the_chunk_the_batch_or_the_threads(ours, window, seed):
    rng = np.random.default_rng(seed)
    heads = random_heads(rng, 2000)
    with caches_for(ours, heads, window, slices=3) as (first, second, neighbour):
        expected = prefilled(ours, first, heads, threads=1)
        ends = np.cumsum(rng.choice([1, 1, 2, 8, 31, 100, STEP_ROWS], 200))
        for start, end in pairwise([0, *ends[ends < 2000].tolist(), 2000]):
            others = random_heads(rng, int(rng.integers(1, 40)))
            work = [(neighbour, segment(0, len(others.keys))), (second, segment(start, end))]
            both = Heads(
                *map(np.concatenate, zip(astuple(others), astuple(heads[start:end]), strict=True))
            )
            found = our_attention(ours, work, both, 0.125, int(rng.choice([1, 2, 3, 16])))
            assert np.array_equal(found[len(others.keys) :], expected[start:end])


@each_set
@pytest.mark.parametrize("window", [0, 100])
@pytest.mark.parametrize("part", ["keys", "values"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_number_that_is_not_finite_reaches_only_the_rows_that_see_it(ours, window, part, bad):
    heads = random_heads(np.random.default_rng(0), 700)
    with caches_for(ours, heads, window, slices=2) as (healthy, sick):
        expected = prefilled(ours, healthy, heads)
        getattr(heads, part)[333, :, 9] = bad
        found = prefilled(ours, sick, heads)
        blocks = np.empty((2, 1, BLOCK_TOKENS, sick.layout.row_width(window)), np.float16)
        assert not sick.export(window, 320, blocks[0]) and sick.export(window, 336, blocks[1])
    sees_it = np.arange(333, 333 + window if window else 700)
    assert not np.isfinite(found[sees_it]).any()
    assert np.array_equal(np.delete(found, sees_it, 0), np.delete(expected, sees_it, 0))


@each_set
def test_neither_another_requests_nan_nor_an_earlier_ones_reaches_a_row(ours):
    heads = random_heads(np.random.default_rng(0), 600)
    nans = Heads(*(np.full_like(array, np.nan) for array in astuple(heads)))
    with caches_for(ours, heads, slices=3) as (clean, used, sick):
        expected = run(ours, clean, heads, segment(0, 50))
        prefilled(ours, used, nans)
        work = [(sick, segment(0, 9)), (used, segment(0, 50))]
        both = Heads(*map(np.concatenate, zip(astuple(nans[:9]), astuple(heads[:50]), strict=True)))
        found = our_attention(ours, work, both, 0.125, 2)
    assert np.isnan(found[:9]).all() and np.array_equal(found[9:], expected)


def pieces(ours, *, rows, keys, heads, kv_heads, size, threads):
    """Returns how many there are, and the largest one's share of the work."""
    layer = LayerParameters(head_size=size, heads=heads, kv_heads=kv_heads)
    with caches_for(ours, random_heads(np.random.default_rng(0), 1)) as (cache,):
        table = row_table([(cache, segment(keys - rows, keys, Attention.BLOCK))], 0)
    room = partial_results(ours, queries=rows * heads, head_size=size, most_keys=keys)
    largest = ctypes.c_int64()
    count = ours.library.count_pieces(
        ctypes.byref(layer), table.ctypes, rows, room, threads, ctypes.byref(largest)
    )
    return count, largest.value / (rows * heads * keys)


@each_set
@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize("rows", [1, 8, 32, 512])
@pytest.mark.parametrize("keys", [4096, 16384])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(16, 2, 512), (16, 4, 128), (32, 8, 128)])
def test_every_core_gets_work(ours, threads, rows, keys, heads, kv_heads, size):
    shape = {"heads": heads, "kv_heads": kv_heads, "size": size}
    count, largest_share = pieces(ours, rows=rows, keys=keys, threads=threads, **shape)
    assert count >= threads and largest_share <= 1 / threads


@each_set
def test_one_row_with_two_kv_heads_is_cut_by_its_keys_and_if_they_are_few_by_its_heads(ours):
    shape = {"rows": 1, "heads": 16, "kv_heads": 2, "size": 512, "threads": 16}
    assert pieces(ours, keys=16384, **shape) == (64, 1 / 64)
    assert pieces(ours, keys=512, **shape) == (16, 1 / 16)


@each_set
def test_a_head_that_is_too_large_keeps_ggmls_attention(ours):
    layers = [LayerCache(heads=1, head_size=size) for size in (512, 576)]
    assert packed_layout(CacheLayout(layers=layers[:1]), ours).is_packed
    assert not packed_layout(CacheLayout(layers=layers), ours).is_packed


@each_set
def test_the_check_passes_and_notices_a_wrong_window(ours, monkeypatch):
    layer = LayerCache(heads=2, head_size=64, window=600)
    assert attention_error(ours, layer, threads=2) < 0.002
    monkeypatch.setattr(
        "denoised.runtime.attention_check.row_table",
        lambda work, window: row_table(work, window - 1),
    )
    assert attention_error(ours, layer, threads=2) > 0.002
