"""The samplers of block diffusion, on logits that the test chooses."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from denoised.decoding.block.parameters import BlockParameters
from denoised.decoding.speculative.lengths import DraftLengths
from denoised.decoding.speculative.parameters import SpeculativeParameters
from denoised.decoding.task import Penalties, Traits
from denoised.steps.segment import host_output
from denoised.steps.stats import StepCost
from harness.block_parity import BLOCK, RECORDED, REPLY_END, SAMPLERS, TOKENS, toy_logits
from harness.ggufs.tiny import MASK
from harness.tasks import decode, decoder_for, generate_task

TRAITS = Traits(vocabulary_size=40, end_tokens=frozenset(), mask_token=MASK, step_rows=96)
DELETE, SPLIT = 1, 2
RESHAPING = BlockParameters(
    block_length=4, confidence_threshold=0.5, edit_threshold=0, edit_tokens=(DELETE, SPLIT)
)
NEMOTRON = SpeculativeParameters(block_length=8)


class Cache:
    """Follows what a KV cache would hold, and checks that no step reads a wrong entry."""

    def __init__(self, method):
        self._method, self.tokens, self._saw = method, [], []

    def take(self, segment):
        """Returns all the tokens that each row sees."""
        start, unit = segment.start, self._method.shape.prefix_unit
        assert start <= len(self.tokens) and start % unit == 0 and len(segment.tokens) <= 96
        for at in range(start):
            assert self._saw[at] == self.tokens[: at // unit * unit + unit]
        self.tokens[start:], last = segment.tokens.tolist(), segment.last_visible
        if segment.is_prefill:
            last = segment.positions // unit * unit + unit - 1 - start
        elif last is None:
            last = [len(segment.tokens) - 1] * len(segment.tokens)
        self._saw[start:] = [self.tokens[: start + each + 1] for each in last]
        return self._saw[start:]


@pytest.mark.parametrize("name", SAMPLERS)
def test_llada2_makes_the_choices_of_diffusers(name):
    prompt, steps, fill, edit = SAMPLERS[name]
    method = BlockParameters(block_steps=steps, confidence_threshold=fill, edit_threshold=edit)
    decoder, cache, given = (
        decoder_for(
            generate_task(
                prompt=TOKENS[:prompt],
                max_tokens=REPLY_END - prompt,
                seed=0,
                parameters=method,
                traits=TRAITS,
            )
        ),
        Cache(method),
        [],
    )

    def run(segment):
        cache.take(segment)
        if segment.is_prefill:
            return np.empty((0, 40), np.float32)
        given.append(cache.tokens[-BLOCK:])
        return toy_logits(np.array(cache.tokens))[segment.outputs % BLOCK]

    segments = decode(decoder, run)
    with np.load(RECORDED) as recorded:
        *expected, last = recorded[name].tolist()
    # Without edits, diffusers still takes a step on each finished block, and ignores it.
    assert given == [block for block in expected if edit < 1 or MASK in block]
    assert decoder.reply.tokens[-BLOCK:] == last
    # No commit has its own pass.
    assert sum(each.is_prefill for each in segments) == (prompt >= BLOCK)


def scripted(*steps):
    """Runs LLaDA2.2 on a block of 4. Returns what each step was given, and the reply."""
    decoder, given = (
        decoder_for(
            generate_task(
                prompt=TOKENS[:1], max_tokens=3, seed=0, parameters=RESHAPING, traits=TRAITS
            )
        ),
        [],
    )

    def run(segment):
        given.append((segment.tokens[1:].tolist(), list(decoder.reply.tokens)))
        logits = 20 * np.eye(40, dtype=np.float32)[steps[min(len(given), len(steps)) - 1]]
        logits[:, 39] += 5  # the next best token
        return logits

    decode(decoder, run)
    assert not any(final for _, final in given)
    return [block for block, _ in given], decoder.reply.tokens


def test_delete_drops_a_position_and_split_puts_a_mask_before_its_token():
    given, reply = scripted([7, 8, 9], [DELETE, 8, 9], [8, 9, 6], [8, SPLIT, 6], [8, 5, 9])
    assert given == [[MASK] * 3, [7, 8, 9], [8, 9, MASK], [8, 9, 6], [8, MASK, 9], [8, 5, 9]]
    assert reply == [8, 5, 9]


@pytest.mark.parametrize("edit", [DELETE, SPLIT])
def test_a_model_that_only_edits_still_ends_with_plain_tokens(edit):
    given, reply = scripted([edit] * 3)
    assert len(reply) == 3 and not {MASK, DELETE, SPLIT} & set(reply) and len(given) < 300


def test_a_block_that_repeats_a_state_is_led_out_of_it():
    given, _ = scripted([7, 8, 9], [6, 8, 9], [7, 8, 9], [39, 8, 9])
    assert given[1:] == [[7, 8, 9], [6, 8, 9], [39, 8, 9]]


def next_token_logits(seen):
    """A causal model, which mostly counts."""
    logits = np.random.default_rng(seen).standard_normal(40).astype(np.float32)
    logits[(seen[-1] + 1) % 36 + 4] += 4
    logits[MASK] = -100
    return logits


def causal_run(method):
    cache = Cache(method)

    def run(segment):
        seen = cache.take(segment)
        rows = [next_token_logits(seen[row]) for row in segment.outputs]
        token = cache.tokens[segment.start - 1]
        for index, row in enumerate(segment.outputs):
            if segment.tokens[row] == MASK:  # it guesses that the counting goes on
                if row and segment.tokens[row - 1] != MASK:
                    token = rows[index - 1].argmax() if index else segment.tokens[row - 1]
                rows[index] = 9 * np.eye(40, dtype=np.float32)[token := (token + 1) % 36 + 4]
        return host_output(np.array(rows, np.float32).reshape(-1, 40), segment.sampling)

    return run


@settings(max_examples=40)
@given(
    options=st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0, 0.8]),
            "top_k": st.sampled_from([0, 3]),
            "draft_length": st.sampled_from([None, 1, 7]),
        }
    ),
    penalties=st.sampled_from(
        [Penalties(), Penalties(presence=0.5, frequency=1.0, repetition=1.3, bias={9: 2.0})]
    ),
    shifted=st.booleans(),
    seed=st.integers(0, 99),
    prompt=st.sampled_from([1, 9, 96]),
)
def test_speculation_writes_what_a_token_at_a_time_would(options, penalties, shifted, seed, prompt):
    def reply(**changes):
        method, traits = NEMOTRON.changed(**options | changes), replace(TRAITS, shifted=shifted)
        decoder = decoder_for(
            generate_task(
                prompt=TOKENS[:prompt] % 36 + 4,
                max_tokens=30,
                seed=seed,
                parameters=method,
                traits=traits,
                penalties=penalties,
                top_logprobs=2,
            )
        )
        segments = decode(decoder, causal_run(method))
        assert max(each.kv_length for each in segments) <= prompt + 30
        return decoder.reply.take_new(), decoder.reply.blocks

    (plain, _), (drafted, rounds) = reply(draft_length=0), reply()
    assert drafted == plain
    assert rounds < 30 or penalties.follow_the_reply or options["temperature"]


class EveryFourthIsForced:
    """A grammar that allows anything, except at every fourth token, where it wants a 5."""

    complete, count = False, 0

    def accept(self, token):
        allowed = self.count % 4 < 3 or token == 5
        self.count += allowed
        return allowed

    def take_forced(self, most):
        return [5] if self.count % 4 == 3 and self.accept(5) else []

    def allowed(self):
        return np.arange(40) == 5


@pytest.mark.parametrize("shifted", [False, True])
def test_a_draft_does_not_run_past_the_tokens_that_a_grammar_forces(shifted):
    def reply(draft_length):
        method = NEMOTRON.changed(temperature=0.8, draft_length=draft_length)
        task = generate_task(
            prompt=TOKENS[:9] % 36 + 4,
            max_tokens=60,
            seed=0,
            parameters=method,
            traits=replace(TRAITS, shifted=shifted),
            top_logprobs=2,
        )
        decode(decoder := decoder_for(task, matcher=EveryFourthIsForced()), causal_run(method))
        return decoder.reply.take_new()

    assert reply(7) == reply(0)


def test_with_a_temperature_a_drafted_token_comes_as_often_as_the_model_says():
    method, prompt = (
        NEMOTRON.changed(temperature=1, draft_length=3),
        np.array([9], np.int32),
    )
    firsts = []
    for seed in range(1000):
        decode(
            decoder := decoder_for(
                generate_task(
                    prompt=prompt, max_tokens=3, seed=seed, parameters=method, traits=TRAITS
                )
            ),
            causal_run(method),
        )
        firsts.append(decoder.reply.tokens[0])
    weights = np.exp(next_token_logits([9]))
    assert np.abs(np.bincount(firsts, minlength=40) / 1000 - weights / weights.sum()).max() < 0.04


@pytest.mark.parametrize("seeded", [True, False])
def test_nemotrons_diffusion_commits_each_block_causally(seeded):
    method = NEMOTRON.changed(self_speculation=False, seeded=seeded)
    decoder = decoder_for(
        generate_task(
            prompt=TOKENS[:9] % 36 + 4, max_tokens=24, seed=0, parameters=method, traits=TRAITS
        )
    )
    steps = [each for each in decode(decoder, causal_run(method)) if not each.is_prefill]
    assert [int((each.tokens == MASK).sum()) for each in steps] == ([0, 7] if seeded else [8]) * 3
    assert len(decoder.reply.tokens) == 24


def test_drafts_grow_with_acceptance_and_shrink_with_the_cost_of_a_row():
    def length(row_cost, accepted, batch_size=1):
        lengths = DraftLengths()
        for _ in range(9):
            lengths.record(drafted=15, accepted=accepted)
        return lengths.worth_drafting(31, StepCost(fixed=1 / batch_size, row=row_cost, adapter=0))

    assert 0 == length(0.08, 0) < length(0.08, 3) < length(0.08, 15)
    assert length(0.08, 6, batch_size=8) < length(0.08, 6) < length(0.01, 6)
