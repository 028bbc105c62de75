"""Drafts speed up a real model and change no reply, wherever they come from."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from denoised.decoding.reply import NO_PREVIEW
from denoised.decoding.speculative.method import speculative_method
from denoised.decoding.speculative.verifier import Draft
from denoised.models.description import describe
from harness.backends import loaded, some_tokens
from harness.ggufs import blocks
from harness.tasks import generate_task, new_loop, starting

LIMIT = 40


class CopyingDrafter:
    """Proposes whatever a given text has at the reply's next positions."""

    def __init__(self, text, sequence, sampler, setup):
        self._text = np.array(text, np.int32)
        self._reply = sequence.reply

    def draft(self, most):
        yield from ()  # it needs no step of its own
        return Draft(self._text[len(self._reply.tokens) :][:most])

    def record(self, draft, verdict):
        assert verdict.written[: verdict.accepted] == draft.tokens[: verdict.accepted].tolist()

    def preview(self):
        return NO_PREVIEW


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    path = blocks.write_nemotron(tmp_path_factory.mktemp("drafter") / "m.gguf")
    model = describe(path)
    traits = replace(model.traits(model.load_vocabulary()), step_rows=96, end_tokens=frozenset())

    def write(text, temperature, *, as_prediction=False):
        """Returns the reply's tokens, and its number of steps or its accepted prediction."""
        parameters = model.family.method.parameters.changed(temperature=temperature)
        method = speculative_method(parameters, partial(CopyingDrafter, text))
        task = generate_task(
            prompt=some_tokens(9), max_tokens=LIMIT, seed=3, parameters=parameters, traits=traits
        )
        if as_prediction:
            method = speculative_method(parameters)
            task = replace(task, prediction=np.array(text, np.int32))
        reports = []
        loop = new_loop(backend, method, reports.append, contexts=1, tokens=256)
        loop.handle(starting(0, task, 256))
        while loop.busy:
            loop.step()
        stats = reports[-1].stats
        tokens = [token for report in reports for token, _ in report.tokens]
        return tokens, stats.accepted_prediction if as_prediction else stats.steps

    with loaded(path, step_rows=96) as (backend, _):
        yield write


@pytest.mark.parametrize("temperature", [0, 1])
def test_right_drafts_save_steps_and_wrong_ones_change_nothing(write, temperature):
    plain, steps = write([], temperature)
    assert len(plain) == steps == LIMIT
    assert write(plain, temperature) == (plain, 2)
    edited = [*plain[:5], plain[5] + 1, *plain[6:12], plain[12] + 1, *plain[13:]]
    assert write(edited, temperature) == (plain, 3)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_prediction_changes_no_reply(write, temperature):
    plain, _ = write([], temperature)
    assert write(plain, temperature, as_prediction=True) == (plain, LIMIT)
    assert write(some_tokens(50, seed=5).tolist(), temperature, as_prediction=True)[0] == plain
