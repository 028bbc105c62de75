"""A step samples all its segments together, and gives each what NumPy would give it alone."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from denoised.runtime import head
from denoised.runtime.runner import GraphRunner
from denoised.runtime.sampler_graph import SamplerShape
from denoised.steps.arrays import every_row
from denoised.steps.sampling import Adjustment, SampleSpec, sample
from denoised.steps.segment import Attention, Segment
from harness.backends import bidirectional, loaded, some_tokens
from tests.support.recorded import RANDOM_CANVAS


def some_spec(rng, rows):
    count = rng.choice([0, 1, 3, 100])
    tokens = rng.choice(320, count, replace=False).astype(np.int32)
    change = Adjustment(
        tokens=tokens,
        bias=3 * rng.standard_normal(count, np.float32),
        repetition=1 + rng.random(count, np.float32),
    )
    change = replace(change, ends=tokens[:2].tolist(), early_rows=rng.choice([0, 2, 40]))
    return SampleSpec(
        given=rng.integers(0, 320, rows, np.int32) if rng.random() < 0.3 else None,
        temperature=rng.choice([0.3, 1.0, 2.0]),
        uniforms=rng.random(rows, np.float32) if rng.random() < 0.6 else None,
        adjustment=change if count else None,
        confidence=rng.random() < 0.5,
        entropy=rng.random() < 0.5,
        candidates=rng.choice([0, 2, 7]),
    )


def test_each_segment_of_a_step_is_sampled_as_numpy_would_by_its_own_spec(tiny_file):
    rng, drew_another = np.random.default_rng(3), False
    with loaded(tiny_file, 512) as (backend, _):
        contexts = backend.new_contexts(4, 256)
        for seed in range(40):
            segments = [
                replace(bidirectional(some_tokens(rows, seed=seed)), sampling=some_spec(rng, rows))
                for rows in rng.choice([1, 3, 20, 75], rng.integers(1, 5))
            ]
            if seed % 4 == 0:  # one that reads only logits stands before the others
                segments[0] = replace(segments[0], sampling=None)
            outputs = backend.run(list(zip(contexts, segments, strict=False)))
            for segment, output in zip(segments, outputs, strict=True):
                if not (spec := segment.sampling):
                    assert not len(output.samples.best)
                    continue
                found, plain = output.samples, sample(output.logits(segment.outputs), spec)
                drew_another |= (found.drawn != found.best).any()
                unasked = {"confidence": not spec.confidence, "entropy": not spec.entropy}
                unasked["candidate_confidence"] = not spec.confidence
                unasked["rank"] = spec.given is None
                for name in (name for name in vars(plain) if not unasked.get(name)):
                    np.testing.assert_allclose(vars(found)[name], vars(plain)[name], atol=1e-4)
        for context in contexts:
            context.free()
    assert drew_another


def canvas(seed, step, rows):
    uniforms = np.random.default_rng([seed, step]).random(rows, np.float32)
    spec = SampleSpec(
        temperature=0.9 - step / 20 - seed / 50,
        uniforms=uniforms,
        soft_embeddings="all" if seed % 2 else "likeliest",
    )
    tokens = some_tokens(rows, 288, seed)
    return Segment(
        tokens=tokens,
        start=0,
        kv_length=rows,
        attention=Attention.CANVAS,
        outputs=every_row(rows),
        sampling=spec,
        conditioned=step > 0,
    )


def test_soft_embeddings_reach_their_own_context_across_chunks():
    def second_step(seeds):
        with loaded(RANDOM_CANVAS, step_rows=64) as (backend, _):
            contexts = {seed: backend.new_contexts(1, 256)[0] for seed in seeds}
            for step in range(2):  # 20 rows each, so the second straddles two chunks of 32
                outputs = backend.run([(contexts[seed], canvas(seed, step, 20)) for seed in seeds])
            found = [output.logits(every_row(20)) for output in outputs]
            for context in contexts.values():
                context.free()
        return found

    for seed, together in enumerate(second_step([0, 1, 2])):
        assert np.abs(together - second_step([seed])[0]).max() < 0.02


@pytest.mark.parametrize(("requests", "rows", "chunks"), [(1, 8, 1), (4, 8, 1), (8, 16, 4)])
def test_a_steady_step_builds_no_graph_and_launches_one_for_each_chunk(
    monkeypatch, requests, rows, chunks
):
    counts = Counter()

    def counted(name):
        real = getattr(GraphRunner, name)
        monkeypatch.setattr(GraphRunner, name, lambda *given: counts.update([name]) or real(*given))

    with loaded(RANDOM_CANVAS, step_rows=128) as (backend, _):
        contexts = backend.new_contexts(requests, 256)
        for step in range(6):  # each request has another temperature at each step
            if step == 2:
                for name in ("new_graph", "allocate", "start"):
                    counted(name)
            backend.run([(each, canvas(seed, step, rows)) for seed, each in enumerate(contexts)])
        for context in contexts:
            context.free()
    assert counts == {"start": 4 * (1 + chunks)}


def test_many_adjusted_logits_make_smaller_chunks_with_the_same_samples(tiny_file, monkeypatch):
    rng, tokens = np.random.default_rng(1), np.arange(100, dtype=np.int32)
    change = Adjustment(
        tokens=tokens,
        bias=3 * rng.standard_normal(100, np.float32),
        repetition=np.ones(100, np.float32),
    )
    segment = replace(bidirectional(some_tokens(20)), sampling=SampleSpec(adjustment=change))
    shapes, of = [], SamplerShape.of
    with loaded(tiny_file) as (backend, context):
        (plain,) = backend.run([(context, segment)])
        monkeypatch.setattr(head, "_MOST_ADJUSTED", 512)
        monkeypatch.setattr(
            SamplerShape, "of", lambda *each: shapes.append(of(*each)) or shapes[-1]
        )
        (found,) = backend.run([(context, segment)])
    assert [(each.rows, each.adjusted) for each in shapes] == [(5, 512)] * 4
    assert found.samples.best.tolist() == plain.samples.best.tolist()
