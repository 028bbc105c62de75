"""When a canvas ends, against logits that the tests choose."""

import numpy as np
import pytest

from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.task import Traits
from denoised.steps.segment import Attention
from harness.tasks import decode, decoder_for, generate_task


def run(script, max_tokens=3, seed=0, blank=None, **settings):
    """Each step is sure of the script's next canvas, as (tokens, how sure); the last repeats."""
    sampler = CanvasParameters(canvas_length=3, canvas_steps=6, **settings)
    traits = Traits(vocabulary_size=50, end_tokens=frozenset({0}), step_rows=4)
    task = generate_task(
        prompt=np.ones(5, np.int32),
        max_tokens=max_tokens,
        seed=seed,
        parameters=sampler,
        traits=traits,
        blank_tokens=blank,
    )
    decoder = decoder_for(task)

    def model(segment):
        if len(segment.outputs):
            tokens, strength = script.pop(0) if len(script) > 1 else script[0]
            return strength * np.eye(50, dtype=np.float32)[tokens]
        return None

    offered = decode(decoder, model)
    return decoder.reply, [segment for segment in offered if segment.attention is Attention.CANVAS]


@pytest.mark.parametrize(
    ("script", "settings", "steps"),
    [
        ([([1, 2, 3], 30)], {}, 2),
        ([([1, 2, 4], 30), ([1, 2, 3], 30)], {}, 3),
        ([([1, 2, 3], 30)], {"canvas_stability": 0}, 1),
        ([([1, 2, 3], 30)], {"canvas_stability": 3}, 4),
        ([([1, 2, 3], 2)], {}, 6),
        ([([1, 2, 3], 2)], {"canvas_confidence": 5}, 2),
    ],
)
def test_a_canvas_ends_when_it_is_stable_and_sure_or_out_of_steps(script, settings, steps):
    reply, offered = run(script, **settings)
    assert (reply.tokens, len(offered)) == ([1, 2, 3], steps)


def test_each_canvas_starts_unconditioned_and_the_limit_cuts_inside_one():
    reply, offered = run([([1, 2, 3], 30)], max_tokens=4)
    assert (reply.tokens, reply.finish) == ([1, 2, 3, 1], "length")
    assert [(r.start, r.conditioned) for r in offered] == [
        (5, False),
        (5, True),
        (8, False),
        (8, True),
    ]


def test_the_seed_sets_the_noise():
    first, again, other = (run([([1, 2, 3], 30)], seed=s)[1][0].tokens.tolist() for s in (1, 1, 2))
    assert first == again != other


EMPTY, BLANK, ANSWER = ([0, 4, 4], 30), ([7, 0, 0], 30), ([7, 2, 0], 30)


@pytest.mark.parametrize(
    ("script", "blank", "tokens", "retries"),
    [
        ([ANSWER], {7}, [7, 2], 0),
        ([EMPTY, ANSWER], {7}, [7, 2], 1),
        ([BLANK, EMPTY, BLANK, ANSWER], {7}, [7, 2], 3),
        ([EMPTY] * 4 + [ANSWER], {7}, [], 3),
        ([EMPTY, ANSWER], None, [], 0),
        ([([1, 2, 3], 30), EMPTY, ANSWER], {7}, [1, 2, 3], 0),
    ],
)
def test_only_an_empty_first_canvas_is_denoised_again(script, blank, tokens, retries):
    reply, _ = run(script, max_tokens=6, blank=blank, canvas_stability=0)
    assert (reply.tokens, reply.retries, reply.finish) == (tokens, retries, "stop")


def test_a_retry_starts_from_fresh_noise_that_the_seed_repeats():
    first, again = (run([EMPTY], blank=set(), canvas_stability=0)[1] for _ in range(2))
    noise = [tuple(segment.tokens) for segment in first]
    assert len(set(noise)) == 4 and noise == [tuple(segment.tokens) for segment in again]
    assert {(segment.start, segment.conditioned) for segment in first} == {(5, False)}


@pytest.mark.parametrize(
    ("preset", "limit", "lengths"),
    [
        ("balanced", 5, [64]),
        ("fast", 100, [100]),
        ("balanced", 326, [256, 70]),
        ("exact", 326, [256, 256]),
    ],
)
def test_outside_exact_a_canvas_shrinks_to_what_the_limit_leaves(preset, limit, lengths):
    method = CanvasParameters(canvas_steps=1).with_preset(preset)
    task = generate_task(
        prompt=np.ones(5, np.int32),
        max_tokens=limit,
        seed=0,
        parameters=method,
        traits=Traits(vocabulary_size=4, end_tokens=frozenset(), step_rows=256),
    )
    decoder = decoder_for(task)
    offered = decode(decoder, lambda segment: np.zeros((len(segment.outputs), 4), np.float32))
    assert [len(each.tokens) for each in offered if each.attention is Attention.CANVAS] == lengths
    assert len(decoder.reply.tokens) == limit
