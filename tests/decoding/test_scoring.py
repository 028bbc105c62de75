"""Each way in which a scorer reuses K/V, against a context that has seen nothing before."""

from dataclasses import replace

import numpy as np
import pytest

from denoised.decoding.decoder import Setup
from denoised.decoding.forms import Form, Line
from denoised.decoding.prompt import Prompt
from denoised.decoding.task import DecideTask, ScoreTask
from denoised.engine.decoders import Decoders
from denoised.models.description import describe
from denoised.settings import Settings
from denoised.steps.segment import Attention, Segment
from harness.backends import loaded
from harness.ggufs import blocks
from harness.ggufs.tiny import write_masked
from harness.tasks import decode, method_for
from tests.support.recorded import RANDOM_CANVAS

WRITERS = {
    "llada": write_masked,
    "dream": lambda path: write_masked(path, "dream"),
    "llada2": lambda path: blocks.write_llada2(path, "2.2"),
    "nemotron": lambda path: blocks.write_nemotron(path, "mistral3"),
    "canvas": lambda path: RANDOM_CANVAS,
}
STEP_ROWS = 96


def tokens(count, seed):
    return np.random.default_rng(seed).integers(30, 90, count, np.int32)


class Rig:
    def __init__(self, path, backend, context):
        description, self.backend, self.context = describe(path), backend, context
        self.parameters = description.method(Settings()).parameters
        self.traits = replace(
            description.traits(description.load_vocabulary()), step_rows=STEP_ROWS
        )

    def run(self, segment):
        return self.backend.run([(self.context, segment)])[0]

    def scores(self, prompt, **fields):
        self.context.clear()
        kind = DecideTask if "forms" in fields else ScoreTask
        task = kind(prompt=Prompt(prompt), parameters=self.parameters, traits=self.traits, **fields)
        decoder = Decoders(method_for(self.parameters)).new(task, Setup())
        self.steps = list(decode(decoder, self.run))
        return decoder.reply.scores


@pytest.fixture(scope="module")
def rig(request, tmp_path_factory):
    path = WRITERS[request.param](tmp_path_factory.mktemp("scoring") / "m.gguf")
    with loaded(path, 1024, STEP_ROWS) as (backend, context):
        yield Rig(path, backend, context)


def form(rest, lines=1):
    line = Line([40, 41], [[[50]], [[51], [52]], [[53]]])
    return Form(rest=rest, lines=[line] * lines, end=2, padding=2)


@pytest.mark.parametrize("rig", WRITERS, indirect=True)
def test_a_question_gets_the_answer_that_it_would_get_alone(rig):
    # The long one overwrites a sliding window.
    state, rests = tokens(150, 0), [tokens(n, n) for n in (20, 500, 7, 33)]
    together = rig.scores(state, forms=tuple(map(form, rests)))
    for rest, found in zip(rests, together, strict=True):
        (alone,) = rig.scores(np.append(state, rest), forms=(form(rest[:0]),))
        assert np.log(found.probabilities) == pytest.approx(np.log(alone.probabilities), abs=0.05)
        assert np.log(found.label_mass) == pytest.approx(np.log(alone.label_mass), abs=0.05)
    assert np.ptp(np.log([each.probabilities[0] for each in together])) > 0.5


@pytest.mark.parametrize("rig", ["llada2", "nemotron", "canvas"], indirect=True)
def test_the_state_is_prefilled_once(rig):
    rig.scores(tokens(320, 0), forms=tuple(form(tokens(20, n)) for n in range(8)))
    assert sum((step.positions < 319).sum() for step in rig.steps) == 319


@pytest.mark.parametrize(
    ("rig", "steps"),
    [("llada", 1), ("canvas", 1), ("llada2", 2), ("nemotron", 4)],
    indirect=["rig"],
)
def test_a_joint_form_takes_as_few_steps_as_the_family_allows(rig, steps):
    assert len(rig.scores(tokens(58, 0), forms=(form(tokens(0, 0), lines=4),))) == 4
    assert sum(not step.is_prefill for step in rig.steps) == steps


def plain_logprobs(rig, text):
    """Of the token after this text, from one pass over all of it."""
    shape = rig.parameters.shape
    causal = shape.is_causal
    block = shape.prefix_unit if shape.has_prefill else 0
    mask = rig.traits.mask_token
    masks = 0 if causal else block - len(text) % block if block else 9
    whole = np.append(text, np.full(masks, mask, np.int32))
    row, rows = len(text) - (causal or rig.traits.shifted), np.arange(len(whole), dtype=np.int32)
    kind = Attention.BLOCK if block else Attention.BIDIRECTIONAL
    visible = rows // block * block + block - 1 if block else None
    output = rig.run(
        Segment(
            tokens=whole,
            start=0,
            kv_length=len(whole),
            attention=kind,
            outputs=rows[[row]],
            last_visible=visible,
        )
    )
    (logits,) = output.logits(rows[:1]).astype(float)
    return logits - np.logaddexp.reduce(logits)


@pytest.mark.parametrize("rig", ["llada", "dream", "llada2", "nemotron"], indirect=True)
@pytest.mark.parametrize("first", [1, 40])
def test_a_token_is_scored_with_only_those_before_it_in_view(rig, first):
    text = tokens(70, 1)
    scores = rig.scores(text, first=first, alternatives=3)
    for at, found in zip(range(first, 70), scores, strict=True):
        plain = plain_logprobs(rig, text[:at])
        assert found.logprob == pytest.approx(plain[text[at]], abs=0.05)
        assert [p for _, p in found.top] == pytest.approx(np.sort(plain)[:-4:-1], abs=0.05)
        near = [(plain > plain[text[at]] + slack).sum() + 1 for slack in (0.1, -0.1)]
        assert near[0] <= found.rank <= near[1]


@pytest.mark.parametrize("rig", ["nemotron"], indirect=True)
def test_an_option_has_the_probability_of_all_its_tokens(rig):
    text, ways = tokens(30, 3), [[50, 60, 61], [50, 62], [51], [51, 63]]
    line = Line([40], [[way] for way in ways])
    (found,) = rig.scores(text, forms=(Form(rest=text[:0], lines=[line], end=2, padding=2),))

    def chance(way):
        whole = np.append(text, np.array([40, *way], np.int32))
        places = range(len(text) + 1, len(whole))
        return np.exp(sum(plain_logprobs(rig, whole[:at])[whole[at]] for at in places))

    plain = np.array([chance(way) for way in ways])
    plain[2] -= plain[3]  # an option does not count where it goes on as another
    assert np.log(found.probabilities) == pytest.approx(np.log(plain / plain.sum()), abs=0.05)
    assert found.label_mass == pytest.approx(plain.sum(), rel=0.05)


@pytest.mark.parametrize("rig", ["nemotron"], indirect=True)
def test_a_causal_pass_scores_a_whole_chunk_in_each_step(rig):
    text = tokens(2 * STEP_ROWS + 2, 2)
    chunked = rig.scores(text, first=1)
    assert [len(step.outputs) for step in rig.steps] == [STEP_ROWS, STEP_ROWS, 1]
    last = rig.scores(text, first=len(text) - 5)
    assert [e.logprob for e in last] == pytest.approx([e.logprob for e in chunked[-5:]], abs=0.05)
