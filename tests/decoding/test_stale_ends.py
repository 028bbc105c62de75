"""On Dream, only a full pass commits an end token."""

import numpy as np
import pytest

from denoised.decoding.task import Traits
from denoised.models import dream
from denoised.settings.decoding import DecodingOptions
from harness.tasks import decode, decoder_for, generate_task

SIZE, END, MASK, WORD = 8, 0, 1, 4
PROMPT = np.full(40, 5, np.int32)
LENGTH, LIMIT = 13, 24


class AnythingButFives:
    """A grammar that refuses a token, so that the decoder must choose another."""

    complete = False

    def accept(self, token):
        return token != 5

    def take_forced(self, most):
        return []

    def allowed(self):
        return np.arange(SIZE) != 5


def run(sampler, matcher=None):
    """A full pass writes LENGTH words. On stale K/V, the model is sure that the reply ends."""

    def model(segment):
        positions = segment.positions[segment.outputs] + 1 - len(PROMPT)
        logits = np.zeros((len(positions), SIZE), np.float32)
        if len(segment.tokens) == segment.kv_length:
            logits[np.arange(len(positions)), np.where(positions < LENGTH, WORD, END)] = (
                3 - positions / 100
            )
        else:
            logits[:, END], logits[:, 5] = 20, 30 * bool(matcher)
        return logits

    traits = Traits(
        vocabulary_size=SIZE, end_tokens=frozenset({END}), mask_token=MASK, shifted=True
    )
    decoder = decoder_for(
        generate_task(prompt=PROMPT, max_tokens=LIMIT, seed=0, parameters=sampler, traits=traits),
        matcher=matcher,
    )
    return decoder.reply, decode(decoder, model)


def dreams(**options):
    return DecodingOptions(temperature=0, block_length=8, **options).applied_to(
        dream.FAMILY.method.parameters
    )


@pytest.mark.parametrize("matcher", [None, AnythingButFives()], ids=["free", "grammar"])
@pytest.mark.parametrize("options", [{}, {"preset": "fast"}, {"window_length": 2}], ids=str)
def test_a_stale_step_does_not_cut_the_reply_short(options, matcher):
    reply, _ = run(dreams(**options), matcher)
    assert (reply.tokens, reply.finish) == ([WORD] * LENGTH, "stop")
    unguarded, _ = run(dreams(**options).changed(end_needs_full_pass=False), matcher)
    assert len(unguarded.tokens) < 8


@pytest.mark.parametrize("steps", [3, 6, 9])
def test_a_block_outlasts_its_steps_by_at_most_one(steps):
    reply, offered = run(dreams(diffusion_steps=steps))
    assert len(reply.tokens) == LENGTH and len(offered) <= steps + reply.blocks
