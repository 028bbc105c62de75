"""Presets, the window, the vicinity and the factor, against the plain path."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.task import Traits
from denoised.settings.decoding import DecodingOptions
from harness.tasks import decode, decoder_for, generate_task
from tests.decoding.test_masked import END, MASK, PROMPT, REFERENCE, SIZE, commits, run, sure_of

NARROW = MaskedParameters(block_length=32, window_length=4, cheap_rows=16)


def test_presets_set_the_approximations_and_options_beat_them():
    exact = MaskedParameters().with_preset("exact")
    assert exact == REFERENCE.changed(early_stop=True)
    assert exact.with_preset("balanced") == MaskedParameters()
    mixed = DecodingOptions(preset="fast", short_tail=False).applied_to(exact)
    assert (mixed.vicinity_refresh, mixed.short_tail) == (True, False)
    assert CanvasParameters().with_preset("fast") == CanvasParameters()


def test_the_factor_asks_more_of_each_further_position():
    table = np.full((4, SIZE), 1e-9)
    table[:, 4] = [0.85, 0.70, 0.78, 0.76]
    table[:, 5] = 1 - table[:, 4]
    assert commits(run(REFERENCE.changed(confidence_factor=1), np.log(table))[1]) == [3, 1]


@pytest.mark.parametrize(("strength", "widest"), [(2, 4), (9, 16)])
def test_the_window_widens_with_success(strength, widest):
    table = sure_of([4] * 32, [2] + [strength] * 31).astype(np.float32)
    task = generate_task(
        prompt=PROMPT,
        max_tokens=32,
        seed=0,
        parameters=NARROW,
        traits=Traits(vocabulary_size=SIZE, end_tokens=frozenset({END}), mask_token=MASK),
    )
    decoder = decoder_for(task)

    def model(segment):
        positions = segment.positions[segment.outputs] - len(PROMPT)
        return table[positions if segment.start else positions * 0] * (1 - positions[:, None] / 999)

    assert max(len(segment.tokens) for segment in decode(decoder, model)[1:]) == widest


@given(
    st.builds(
        MaskedParameters,
        block_length=st.integers(1, 40),
        window_length=st.integers(0, 9),
        cheap_rows=st.integers(1, 64),
        tail_length=st.integers(0, 9),
        diffusion_steps=st.none() | st.integers(1, 60),
        confidence_threshold=st.sampled_from([0, 0.4]),
        confidence_factor=st.sampled_from([0, 1]),
        vicinity_refresh=st.booleans(),
    ),
    st.integers(1, 70),
    st.booleans(),
)
def test_no_step_sees_a_key_of_another_token_than_stands_there(sampler, positions, shifted):
    table = 2 * np.random.default_rng(positions).standard_normal((positions, SIZE))
    table -= sure_of([END], 99) + sure_of([MASK], 99)
    reply, steps = run(sampler, table, shifted=shifted)
    assert reply.tokens == table.argmax(axis=1).tolist()
    assert len(steps) <= (sampler.diffusion_steps or positions)
    held, final = np.full(len(PROMPT) + positions, -1), np.concatenate([PROMPT, reply.tokens])
    for segment in steps:
        held[segment.positions] = segment.tokens
        assert (held[: segment.kv_length] >= 0).all()
        first = segment.positions[segment.outputs[0]] + shifted
        assert held[:first].tolist() == final[:first].tolist()


def test_the_vicinity_spares_the_prompt():
    sampler = MaskedParameters(block_length=20, tail_length=0, vicinity_refresh=True)
    _, steps = run(sampler, sure_of([4] * 40, [9] * 19 + [2] + [9] * 20))
    assert (steps[-1].start, steps[-1].kv_length) == (len(PROMPT) + 20 - 16, len(PROMPT) + 40)
