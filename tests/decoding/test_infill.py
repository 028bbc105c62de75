"""Finding a hole's length, with a model that counts."""

from types import SimpleNamespace

import numpy as np
import pytest

from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.speculative.parameters import SpeculativeParameters
from denoised.decoding.task import Traits
from denoised.models.description import describe
from denoised.settings import Settings
from denoised.steps.segment import Attention
from harness.backends import loaded, some_tokens
from harness.tasks import decode, decoder_for, generate_task

SIZE, FIRST = 200, 10
PROMPT = np.arange(FIRST, FIRST + 3, dtype=np.int32)
SAMPLERS = [
    MaskedParameters(),
    MaskedParameters(dual_cache=False),
    CanvasParameters(canvas_length=96),
    SpeculativeParameters(),
]


class Bytewise:
    """Each token is the byte of its id."""

    def piece(self, token):
        return bytes([token])

    def tokens_of(self, text):
        return list(text)


def fill(sampler, missing, limit, segments=None):
    """The model expects position p to hold FIRST + p, and a near miss more than a far one."""
    suffix = np.arange(4, dtype=np.int32) + PROMPT[-1] + 1 + missing
    traits = Traits(
        vocabulary_size=SIZE,
        end_tokens=frozenset({0}),
        mask_token=1,
        step_rows=96,
        shifted=sampler.shape.is_causal,
    )
    decoder = decoder_for(
        generate_task(
            prompt=PROMPT,
            max_tokens=limit,
            seed=0,
            parameters=sampler,
            traits=traits,
            suffix=suffix,
        ),
        spelling=Bytewise(),
    )

    def model(segment):
        expected = FIRST + segment.positions[segment.outputs] + traits.shift
        distance = np.abs(np.arange(SIZE) - expected[:, None])
        return (-distance - 20 * (distance > 0)).astype(np.float32)

    found = decode(decoder, model)
    if segments is not None:
        segments += found
    return decoder.reply


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("missing", [0, 1, 7, 16, 17, 50])
def test_the_middle_is_as_long_as_what_is_missing(sampler, missing):
    reply = fill(sampler, missing, 256)
    assert (reply.tokens, reply.finish) == ((PROMPT[-1] + 1 + np.arange(missing)).tolist(), "stop")


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_middle_that_needs_more_than_the_limit_ends_with_length(sampler):
    reply = fill(sampler, 30, 20)
    assert (len(reply.tokens), reply.finish) == (20, "length")


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(("missing", "holes"), [(11, 1), (27, 2)])
def test_the_search_adds_at_most_three_steps_to_a_hole(sampler, missing, holes):
    segments = []
    assert len(fill(sampler, missing, 256, segments).tokens) == missing
    searching = [each for each in segments if not each.is_prefill and not each.sampling]
    assert len(searching) <= 3 * holes


@pytest.mark.parametrize("name", ["tiny_file", "toy_file"])
def test_the_first_position_sees_the_suffix(request, name):
    model, first_logits = describe(request.getfixturevalue(name)), []
    traits = Traits(vocabulary_size=320, end_tokens=frozenset(), mask_token=3, step_rows=32)
    with loaded(model.file.path) as (backend, context):
        for seed in (1, 2):
            sampler, suffix = model.method(Settings()).parameters, some_tokens(6, seed=seed)
            steps = decoder_for(
                generate_task(
                    prompt=PROMPT,
                    max_tokens=64,
                    seed=0,
                    parameters=sampler,
                    traits=traits,
                    suffix=suffix,
                ),
                spelling=SimpleNamespace(piece=lambda token: b"%d," % token),
            ).steps()
            (output,) = backend.run([(context, segment := next(steps))])
            if segment.attention is Attention.CAUSAL:
                (output,) = backend.run([(context, steps.send(output))])
            first_logits.append(output.logits(np.zeros(1, np.int32)))
    assert np.abs(first_logits[0] - first_logits[1]).max() > 0.01
