"""A drafter that the package knows nothing of speeds up a real model, and changes no reply."""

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

    def write(text, temperature):
        """Returns the reply's tokens, and its number of steps."""
        parameters = model.family.method.parameters.changed(temperature=temperature)
        method = speculative_method(parameters, partial(CopyingDrafter, text))
        task = generate_task(
            prompt=some_tokens(9), max_tokens=LIMIT, seed=3, parameters=parameters, traits=traits
        )
        reports = []
        loop = new_loop(backend, method, reports.append, contexts=1, tokens=256)
        loop.handle(starting(0, task, 256))
        while loop.busy:
            loop.step()
        return [token for report in reports for token, _ in report.tokens], reports[-1].stats.steps

    with loaded(path, step_rows=96) as (backend, _):
        yield write


@pytest.mark.parametrize("temperature", [0, 1])
def test_right_drafts_save_steps_and_wrong_ones_change_nothing(write, temperature):
    plain, steps = write([], temperature)
    assert len(plain) == steps == LIMIT
    assert write(plain, temperature) == (plain, 2)
    edited = [*plain[:5], plain[5] + 1, *plain[6:12], plain[12] + 1, *plain[13:]]
    assert write(edited, temperature) == (plain, 3)
