"""Drafts from the prompt and from a prediction, with a model that writes a given text."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.decoding.speculative.parameters import SpeculativeParameters
from denoised.decoding.task import Traits
from harness.tasks import decode, decoder_for, generate_task

SIZE = 400
TEXT = np.random.default_rng(0).permutation(np.arange(10, 210)).tolist()
OTHER = list(range(300, 310))
EDITS = {
    "none": TEXT,
    "a token is replaced": TEXT[:100] + OTHER[:1] + TEXT[101:],
    "an insertion": TEXT[:100] + OTHER[:3] + TEXT[100:],
    "a deletion": TEXT[:100] + TEXT[130:],
    "the halves change places": TEXT[100:] + TEXT[:100],
}


def write(wanted, *, prompt=(2, 3), prediction=(), shifted=True):
    """Returns the reply and its steps. The model's own drafts are all wrong."""
    traits = Traits(
        vocabulary_size=SIZE, end_tokens=frozenset({0}), mask_token=1, step_rows=96, shifted=shifted
    )
    task = generate_task(
        prompt=np.array(prompt, np.int32),
        prediction=np.array(prediction, np.int32),
        max_tokens=300,
        parameters=SpeculativeParameters(),
        traits=traits,
    )
    following = np.array([*prompt[1:], *wanted, *[0] * 100])

    def model(segment):
        best = following[segment.positions[segment.outputs]]
        best[segment.tokens[segment.outputs] == traits.mask_token] = SIZE - 1
        return np.where(np.arange(SIZE) == best[:, None], 3, 0).astype(np.float32)

    decoder = decoder_for(task)
    segments = decode(decoder, model)
    return decoder.reply, sum(not segment.is_prefill for segment in segments)


@pytest.mark.parametrize("shifted", [True, False])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("source", ["prompt", "prediction"])
def test_a_copy_is_drafted_and_goes_on_after_an_edit(source, edit, shifted):
    reply, steps = write(EDITS[edit], shifted=shifted, **{source: TEXT})
    assert reply.tokens == EDITS[edit]
    assert steps < len(reply.tokens) / 7


def test_a_replaced_token_costs_one_step():
    wrong = [SIZE - 2 if index % 10 == 9 else token for index, token in enumerate(TEXT)]
    reply, steps = write(TEXT, prediction=wrong)
    assert reply.accepted_prediction == 180
    assert steps <= 24


def test_among_equal_lines_a_copy_keeps_its_place():
    line = TEXT[:30]
    text = [token for number in OTHER[:8] for token in [*line, number]]
    reply, _ = write(text, prediction=text)
    assert reply.accepted_prediction == len(text)


def test_a_reply_that_repeats_itself_is_drafted():
    assert write(OTHER[:3] * 60)[1] < 20


def test_a_prediction_that_the_reply_lacks_is_not_accepted():
    assert write(OTHER, prediction=TEXT)[0].accepted_prediction == 0


few_tokens = st.lists(st.integers(2, 5), min_size=1, max_size=40)


@given(few_tokens, few_tokens, few_tokens)
def test_no_text_changes_a_reply(wanted, prompt, prediction):
    reply, _ = write(wanted, prompt=prompt, prediction=prediction)
    assert reply.tokens == wanted
    assert reply.accepted_prediction <= min(len(wanted), len(prediction))
