"""Prompts with media spans: where a prefill cuts them, and what the engine then computes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.decoding.prefill import prefill
from denoised.decoding.prompt import MediaSpan, Prompt
from denoised.decoding.task import GenerateTask
from denoised.engine.messages import Cancel
from denoised.models.description import describe
from denoised.settings import Settings
from denoised.steps.picture import Picture
from harness.backends import loaded, some_tokens
from harness.ggufs import blocks
from harness.tasks import new_loop, starting
from tests.support.recorded import RANDOM_CANVAS

PLACEHOLDER = 7


def span(start, length, seed=0):
    picture = Picture(width=1, height=1, pixels=b"", digest=bytes([seed]))
    return MediaSpan(start=start, length=length, picture=picture)


def embeddings(picture, rows, width):
    return np.random.default_rng(picture.digest[0]).standard_normal((rows, width), np.float32)


class SlowEncoder:
    """Stands in for a projector. A span takes it three turns."""

    def __init__(self, width):
        self.width = width
        self.begun = 0
        self.abandoned = 0

    def begin(self, picture, part, rows):
        self.begun += 1
        self._turns = [None, None, embeddings(picture, rows, self.width)]
        return self

    def advance(self, seconds):
        return self._turns.pop(0)

    def abandon(self):
        self.abandoned += 1

    def free(self):
        pass


@given(
    gaps_and_lengths=st.lists(st.tuples(st.integers(0, 40), st.integers(1, 40)), max_size=4),
    tail=st.integers(0, 40),
    rows=st.integers(1, 50),
    block=st.sampled_from([1, 4, 16]),
)
def test_a_prefill_covers_the_prompt_once_and_never_cuts_a_span(
    gaps_and_lengths, tail, rows, block
):
    spans = []
    end = 0
    for gap, length in gaps_and_lengths:
        spans.append(span(end + gap, length, seed=len(spans)))
        end = spans[-1].end
    prompt = Prompt(some_tokens(end + tail), tuple(spans))
    encoded = {each.start: embeddings(each.picture, each.length, 1) for each in spans}
    chunks = [prompt.with_media(chunk, encoded) for chunk in prefill(prompt, 0, rows, block)]
    assert [position for chunk in chunks for position in chunk.positions] == list(
        range(len(prompt))
    )
    assert all(chunk.is_prefill and chunk.start % block == 0 for chunk in chunks)
    assert all(len(chunk.tokens) <= max(rows, block) or chunk.embeddings for chunk in chunks)
    found = [
        (chunk.start + rows.first_row, rows.values.tolist())
        for chunk in chunks
        for rows in chunk.embeddings
    ]
    assert found == [(start, values.tolist()) for start, values in encoded.items()]


class Engine:
    """The warm contexts of a real model, with a prompt cache."""

    def __init__(self, path, backend):
        model = describe(path)
        width = model.file.metadata[f"{model.file.architecture}.embedding_length"]
        self.encoder = backend.image_encoder = SlowEncoder(width)
        self._method = model.method(Settings(canvas_steps=2))
        traits = model.traits(model.load_vocabulary())
        self._traits = replace(
            traits, step_rows=model.step_rows(Settings(n_ubatch=96)), end_tokens=frozenset()
        )
        self.reports = []
        self.loop = new_loop(backend, self._method, self.reports.append, contexts=2, tokens=512)

    def prompt(self, picture, ending=1):
        """The picture has the positions from 40 to 70."""
        tokens = np.concatenate([some_tokens(70, 200), some_tokens(40, 200, ending)])
        tokens[40:70] = PLACEHOLDER
        return Prompt(tokens, (span(40, 30, picture),))

    def start(self, job, prompt, owner=""):
        task = GenerateTask(
            prompt=prompt,
            max_tokens=1,
            parameters=self._method.parameters,
            traits=self._traits,
            top_logprobs=5,
            cache_owner=owner,
        )
        self.loop.handle(starting(job, task, 512, cache_room=1 << 30))

    def read(self, prompt, owner=""):
        """Returns how many tokens were cached, and the top logprobs of the first token."""
        self.reports.clear()
        self.start(0, prompt, owner)
        while self.loop.busy:
            self.loop.step()
        ((_, logprobs),) = self.reports[-1].tokens
        return self.reports[0].cached_tokens, np.array([value for _, value in logprobs.top])


@pytest.fixture(params=["masked", "llada2", "nemotron", "canvas"])
def engine(request, tmp_path, tiny_file):
    path = {
        "masked": lambda: tiny_file,
        "llada2": lambda: blocks.write_llada2(tmp_path / "m.gguf", "2.0"),
        "nemotron": lambda: blocks.write_nemotron(tmp_path / "m.gguf"),
        "canvas": lambda: RANDOM_CANVAS,
    }[request.param]()
    with loaded(path, 512, step_rows=96) as (backend, _):
        yield Engine(path, backend)


def test_the_model_reads_a_spans_embeddings_and_not_its_placeholders(engine):
    prompt = engine.prompt(picture=1)
    other_placeholders = prompt.tokens.copy()
    other_placeholders[40:70] += 1
    _, logprobs = engine.read(prompt, owner=None)
    _, same = engine.read(Prompt(other_placeholders, prompt.spans), owner=None)
    _, other = engine.read(engine.prompt(picture=2), owner=None)
    assert np.abs(same - logprobs).max() < 1e-4 < np.abs(other - logprobs).max() / 10


@pytest.mark.parametrize("engine", ["nemotron", "canvas"], indirect=True)
def test_the_cache_tells_pictures_apart_and_never_resumes_inside_one(engine):
    assert engine.read(engine.prompt(picture=1))[0] == 0
    # Another ending shares 64 tokens in whole blocks, and that is inside the picture.
    for prompt, expected in (
        (engine.prompt(picture=1), 96),
        (engine.prompt(picture=2), 32),
        (engine.prompt(picture=1, ending=2), 32),
    ):
        cached, logprobs = engine.read(prompt)
        assert cached == expected
        assert np.abs(logprobs - engine.read(prompt, owner=None)[1]).max() < 0.02


@pytest.mark.parametrize("engine", ["canvas"], indirect=True)
def test_a_picture_is_encoded_once_for_each_owner(engine):
    for ending, owner, encodings in (1, "a", 1), (2, "a", 1), (1, "b", 2):
        engine.read(engine.prompt(picture=1, ending=ending), owner)
        assert engine.encoder.begun == encodings


@pytest.mark.parametrize("engine", ["canvas"], indirect=True)
def test_other_jobs_go_on_beside_an_encoding_and_a_cancel_abandons_it(engine):
    engine.start(1, engine.prompt(picture=1))
    engine.loop.step()
    engine.start(2, Prompt(some_tokens(5, 200)))
    engine.loop.step()
    engine.loop.step()
    assert engine.encoder._turns and any(
        report.job == 2 and report.stats.prefill_seconds for report in engine.reports
    )
    engine.loop.handle(Cancel(1))
    assert (engine.encoder.begun, engine.encoder.abandoned) == (1, 1)
