"""The masked samplers, against logits that the tests choose."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.task import Penalties, Traits
from denoised.errors import GenerationFailed
from harness.backends import full_pass, loaded, some_tokens
from harness.tasks import decode, decoder_for, generate_task

SIZE, END, MASK = 12, 0, 1
PROMPT = np.array([5, 6, 7], np.int32)
REFERENCE = MaskedParameters(
    confidence_threshold=0, dual_cache=False, short_tail=False, early_stop=False
)


def run(sampler, table, *, shifted=False, seed=0, is_open_ended=False):
    """Position i always gets row i of the table. Returns the reply and the rows of each step."""
    table = np.asarray(table, np.float32)
    traits = Traits(
        vocabulary_size=table.shape[1],
        end_tokens=frozenset({END}),
        mask_token=MASK,
        shifted=shifted,
    )
    decoder = decoder_for(
        generate_task(
            prompt=PROMPT,
            max_tokens=len(table),
            is_open_ended=is_open_ended,
            seed=seed,
            parameters=sampler,
            traits=traits,
        )
    )

    def model(segment):
        return table[segment.positions[segment.outputs] + shifted - len(PROMPT)]

    return decoder.reply, decode(decoder, model)


def sure_of(tokens, strengths):
    return np.eye(SIZE)[tokens] * np.reshape(strengths, (-1, 1))


def commits(steps):
    """How many positions each step of a single block committed."""
    return (-np.diff([len(segment.outputs) for segment in steps] + [0])).tolist()


def test_llada_spreads_a_block_over_its_steps_with_the_remainder_first():
    _, steps = run(REFERENCE.changed(diffusion_steps=4), sure_of([4] * 10, 3))
    assert commits(steps) == [3, 3, 2, 2]


def test_llada_fills_blocks_from_the_left_and_positions_by_confidence():
    sampler = REFERENCE.changed(reference_block_length=3)
    reply, steps = run(sampler, sure_of([4, 5, 6, 7, 8, 9], [1, 3, 2, 9, 7, 8]))
    assert [(segment.outputs - 3).tolist() for segment in steps] == [
        [0, 1, 2],
        [0, 2],
        [0],
        [3, 4, 5],
        [4, 5],
        [4],
    ]
    assert (reply.tokens, reply.finish) == ([4, 5, 6, 7, 8, 9], "length")


def test_dream_commits_a_growing_share_and_all_at_the_last_step():
    sampler = REFERENCE.changed(schedule="dream", ranking="entropy", diffusion_steps=5)
    times, masks, expected = np.linspace(1, 1e-3, 6), 23, []
    for step in range(4):
        expected.append(int(masks * (1 - times[step + 1] / times[step])))
        masks -= expected[-1]
    assert commits(run(sampler, sure_of([4] * 23, 3))[1]) == [*expected, masks]


@pytest.mark.parametrize(
    ("ranking", "first"), [("maskgit_plus", 0), ("topk_margin", 1), ("entropy", 2)]
)
def test_each_ranking_prefers_its_own_position(ranking, first):
    table = np.full((3, SIZE), 1e-9)
    table[0, 2:] = [0.60, 0.30] + [0.10 / 8] * 8
    table[1, 2:] = [0.55] + [0.05] * 9
    table[2, 2:4] = [0.51, 0.49]
    _, steps = run(REFERENCE.changed(ranking=ranking), np.log(table))
    assert set(steps[0].outputs) - set(steps[1].outputs) == {len(PROMPT) + first}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, np.array([0.25, 0.09, 0.0225, 0.0025]) / 0.365),
        ({"temperature": 1, "top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1, "top_p": 0.9}, np.array([0.5, 0.3, 0.15, 0]) / 0.95),
        ({"temperature": 1, "top_p": 0}, [1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.5}, [0.625, 0.375, 0, 0]),
        ({"temperature": 0}, [1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_tempered_and_filtered_distribution(settings, expected):
    table = np.tile(np.log([1e-12, 1e-12, 0.5, 0.3, 0.15, 0.05]), (4000, 1))
    reply, _ = run(REFERENCE.changed(diffusion_steps=1, **settings), table)
    np.testing.assert_allclose(
        np.bincount(reply.tokens, minlength=6)[2:] / 4000, expected, atol=0.025
    )


def test_the_threshold_commits_every_sure_position_and_always_the_best():
    sampler = REFERENCE.changed(confidence_threshold=0.9)
    assert commits(run(sampler, sure_of([4] * 5, [9, 1, 9, 2, 9]))[1]) == [3, 1, 1]


def test_the_threshold_reads_untempered_confidence():
    sampler = REFERENCE.changed(confidence_threshold=0.9, temperature=0.1)
    assert commits(run(sampler, sure_of([4] * 3, 2))[1]) == [1, 1, 1]


@pytest.mark.parametrize("shifted", [False, True])
def test_the_dual_cache_feeds_only_the_block_and_the_tail_is_short(shifted):
    sampler = MaskedParameters(block_length=2, tail_length=3)
    reply, steps = run(sampler, sure_of([4, 5, 6, 7, 8, 9], 2), shifted=shifted)
    assert [(segment.start, len(segment.tokens), segment.kv_length) for segment in steps[:4]] == [
        (0, 8, 8), (3 - shifted, 2 + shifted, 8), (0, 9, 9), (5 - shifted, 2 + shifted, 9),
    ]  # fmt: skip
    assert reply.tokens == [4, 5, 6, 7, 8, 9]


def test_early_stop_changes_the_steps_and_not_the_reply():
    table = sure_of([4, 5, END, 6, 7, 8], [5, 3, 6, 2, 1, 1])
    slow, all_steps = run(REFERENCE, table)
    quick, few_steps = run(REFERENCE.changed(early_stop=True), table)
    assert (quick.tokens, quick.finish) == (slow.tokens, slow.finish) == ([4, 5], "stop")
    assert (len(few_steps), len(all_steps)) == (3, 6)


def test_the_mask_never_wins_a_position():
    reply, _ = run(REFERENCE.changed(temperature=1), sure_of([MASK] * 3, 90) + sure_of([4] * 3, 40))
    assert reply.tokens == [4, 4, 4]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_fail_the_request(value):
    table = sure_of([4, 4], 3)
    table[1, 7] = value
    with pytest.raises(GenerationFailed, match="not finite"):
        run(REFERENCE, table)


def test_guidance_pushes_away_from_the_reply_without_a_prompt():
    traits = Traits(vocabulary_size=4, end_tokens=frozenset({END}), mask_token=MASK)

    def model(segment):
        without_prompt = (segment.tokens[:3] == MASK).all()
        return np.array([[0, 0, 5, 1] if without_prompt else [0, 0, 5, 4]], np.float32)

    for scale, expected in ((0, [2]), (1, [3])):
        decoder = decoder_for(
            generate_task(
                prompt=PROMPT,
                max_tokens=1,
                seed=0,
                parameters=MaskedParameters(guidance_scale=scale),
                traits=traits,
            )
        )
        decode(decoder, model)
        assert decoder.reply.tokens == expected


@given(
    st.builds(
        MaskedParameters,
        temperature=st.sampled_from([0, 1e-30, 0.7]),
        top_p=st.sampled_from([0, 0.5, 1]),
        top_k=st.integers(0, 20),
        ranking=st.sampled_from(["confidence", "origin", "maskgit_plus", "topk_margin", "entropy"]),
        schedule=st.sampled_from(["even", "dream"]),
        diffusion_steps=st.none() | st.integers(1, 50),
        block_length=st.none() | st.integers(1, 40),
        confidence_threshold=st.sampled_from([0, 0.3]),
        dual_cache=st.booleans(),
        short_tail=st.booleans(),
        tail_length=st.integers(0, 9),
    ),
    st.integers(1, 40),
)
def test_any_sampler_fills_every_position_within_its_steps(sampler, positions):
    table = np.random.default_rng(positions).standard_normal((positions, SIZE)) - sure_of([END], 99)
    reply, steps = run(sampler, table)
    assert len(reply.tokens) == positions
    assert MASK not in reply.tokens
    assert len(steps) <= (sampler.diffusion_steps or positions)


def test_the_reference_sampler_on_our_graph_equals_a_plain_loop_on_libllama(tiny_file):
    prompt, mask = some_tokens(6), 3
    sequence = np.concatenate([prompt, np.full(8, mask, np.int32)])
    for block in (slice(6, 10), slice(10, 14)):
        for _ in range(4):
            logits = full_pass(tiny_file, sequence, backend="llama")[block]
            logits[:, mask] = -np.inf
            confidence = np.exp(logits.max(axis=1)) / np.exp(logits).sum(axis=1)
            position = np.where(sequence[block] == mask, confidence, 0).argmax()
            sequence[block][position] = logits[position].argmax()
    sampler = REFERENCE.changed(block_length=4)
    decoder = decoder_for(
        generate_task(
            prompt=prompt,
            max_tokens=8,
            seed=0,
            parameters=sampler,
            traits=Traits(vocabulary_size=320, end_tokens=frozenset(), mask_token=mask),
        )
    )
    with loaded(tiny_file) as (backend, context):
        decode(decoder, lambda rows: backend.run([(context, rows)])[0])
    assert decoder.reply.tokens == sequence[6:].tolist()


@pytest.mark.parametrize(
    ("penalties", "expected"),
    [
        (Penalties(), [5, 5, 5, 5]),
        (Penalties(presence=1.5), [5, 4, 5, 5]),
        (Penalties(frequency=0.6), [5, 5, 4, 5]),
        (Penalties(repetition=2), [4, 5, 5, 5]),  # 5 is in the prompt
        (Penalties(bias={5: -100, 9: 3.5}), [9, 9, 9, 9]),
    ],
)
def test_penalties_count_what_is_committed(penalties, expected):
    table = (sure_of([5] * 4, 4) + sure_of([4] * 4, 3)).astype(np.float32)
    task = generate_task(
        prompt=PROMPT,
        max_tokens=4,
        seed=0,
        parameters=REFERENCE.changed(block_length=1),
        traits=Traits(vocabulary_size=SIZE, end_tokens=frozenset({END}), mask_token=MASK),
        penalties=penalties,
    )
    decoder = decoder_for(task)
    decode(decoder, lambda segment: table[segment.outputs - len(PROMPT)])
    assert decoder.reply.tokens == expected


@pytest.mark.parametrize("preset", ["exact", "balanced", "fast"])
@pytest.mark.parametrize("options", [{}, {"diffusion_steps": 64}, {"early_stop": False}], ids=str)
def test_with_no_limit_a_short_reply_takes_the_steps_of_a_limit_of_256(preset, options):
    parameters = MaskedParameters(tail_length=0).with_preset(preset).changed(**options)
    table = sure_of([4] * 40 + [END] * 3960, 9)
    limited, its_steps = run(parameters, table[:256])
    reply, steps = run(parameters, table, is_open_ended=True)
    assert (reply.tokens, reply.finish) == (limited.tokens, "stop") == ([4] * 40, "stop")
    assert [step.tokens.tolist() for step in steps] == [step.tokens.tolist() for step in its_steps]


@pytest.mark.parametrize("preset", ["exact", "balanced", "fast"])
def test_with_no_limit_a_long_reply_runs_to_its_end_token(preset):
    parameters = MaskedParameters(diffusion_steps=32).with_preset(preset)
    reply, steps = run(parameters, sure_of([4] * 700 + [END] * 3300, 9), is_open_ended=True)
    assert (reply.tokens, reply.finish) == ([4] * 700, "stop")
    assert max(step.kv_length for step in steps) <= len(PROMPT) + 704 + 96
