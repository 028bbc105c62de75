"""The step loop under load, on a real back end."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.task import Traits
from denoised.engine.core import scheduler
from denoised.engine.messages import Failed
from denoised.models.description import describe
from denoised.runtime.compute_buffers import ComputeBuffers
from denoised.runtime.head import Head
from denoised.settings import Settings
from denoised.steps.sampling import SampleSpec
from harness.backends import bidirectional, loaded, some_tokens
from harness.tasks import decoder_for, generate_task, method_for, new_loop, starting
from tests.support.recorded import RANDOM_CANVAS

PROMPT, BLOCK = 10, 16
MISSHAPEN = 13


def last_requests_steps(path, requests, **options):
    """How many rows each step of the last request feeds."""
    model, fed = describe(path), []
    sampler = model.method(Settings(**options)).parameters
    traits = model.traits(model.load_vocabulary())
    task = generate_task(
        prompt=some_tokens(PROMPT),
        max_tokens=64,
        seed=0,
        parameters=sampler,
        traits=traits,
        repeatable=False,
    )
    with loaded(path) as (backend, _):
        loop = new_loop(backend, method_for(sampler), contexts=requests, tokens=1024)
        run = backend.run
        backend.run = lambda work: fed.append(len(work[-1][1].tokens)) or run(work)
        for number in range(requests):
            loop.handle(starting(number, task, 1024))
        for _ in range(8):
            loop.step()
    return fed


@pytest.mark.parametrize("options", [{}, {"window_length": 0}])
def test_load_changes_neither_the_tail_nor_the_window(tiny_file, options):
    alone, crowded = (last_requests_steps(tiny_file, count, **options) for count in (1, 8))
    assert alone == crowded and alone[0] == PROMPT + BLOCK + 24


@pytest.mark.parametrize("failing_chunk", [1, 2])
def test_a_failure_in_a_batchs_head_changes_no_reply(monkeypatch, failing_chunk):
    """A canvas's next step reads the soft embeddings that each chunk of the head overwrites."""
    method = CanvasParameters(
        canvas_length=48, canvas_steps=4, canvas_stability=99, short_canvas=False
    )
    traits = Traits(vocabulary_size=288, end_tokens=frozenset(), step_rows=96)

    def replies(failing_chunk):
        sent, chunks, compute = [], count(), Head._compute

        def failing(*arguments):
            if next(chunks) == failing_chunk:
                raise MemoryError
            return compute(*arguments)

        with loaded(RANDOM_CANVAS, step_rows=96) as (backend, _), monkeypatch.context() as patch:
            loop = new_loop(backend, method_for(method), sent.append, contexts=2, tokens=256)
            for number in range(2):
                task = generate_task(
                    prompt=some_tokens(5, 288),
                    max_tokens=48,
                    seed=number,
                    parameters=method,
                    traits=traits,
                    top_logprobs=0,
                )
                loop.handle(starting(number, task, 256))
            for _ in range(2):  # the prefill, and the first step
                loop.step()
            patch.setattr(Head, "_compute", failing)
            while loop.busy:
                loop.step()
        assert next(chunks) > 2
        return sorted((news.job, news.tokens) for news in sent if news.finish)

    assert replies(failing_chunk) == replies(None)


@pytest.mark.parametrize("requests", [2, 16])
def test_a_full_batch_needs_no_more_compute_buffer_than_is_reserved(tiny_file, requests):
    with loaded(tiny_file, 1024) as (backend, context):
        reserved = backend.footprint(1024).compute_buffer.at(1024)
        trial = ComputeBuffers(backend._model, 1024, threads=1)
        work = [(context, bidirectional(some_tokens(1024 // requests), 0, 1024))] * requests
        trial.build(trial.group(work, range(3))[1], trial.layers.new_graph())
        needed = trial.layers.measure() + trial.store.sizes()
        trial.free()
    assert needed.total() <= reserved.total()


def task_of(path, prompt, **options):
    model = describe(path)
    method, traits = (
        model.method(Settings(**options)).parameters,
        model.traits(model.load_vocabulary()),
    )
    return generate_task(
        prompt=some_tokens(prompt), max_tokens=8, seed=0, parameters=method, traits=traits
    )


def run_all(backend, tasks, method=None, **options):
    """The news of these jobs, in order."""
    news = []
    method = method or method_for(tasks[0].parameters)
    loop = new_loop(backend, method, news.append, contexts=len(tasks), tokens=512, **options)
    for number, task in enumerate(tasks):
        loop.handle(starting(number, task, 512))
    while loop.busy:
        loop.step()
    return news


def tokens_of(news, job):
    return [token for each in news if each.job == job for token, _ in each.tokens]


def test_others_step_between_the_parts_of_a_long_pass_and_no_reply_changes(tiny_file, monkeypatch):
    tasks = [task_of(tiny_file, length) for length in (400, 200, 5)]
    with loaded(tiny_file) as (backend, _):
        monkeypatch.setattr(scheduler, "_MANY_ROWS", 9999)
        plain = run_all(backend, tasks)
        monkeypatch.setattr(scheduler, "_MANY_ROWS", 128)
        for name in ("_LONG_SECONDS", "PART_SECONDS"):
            monkeypatch.setattr(scheduler, name, 0)
        cut = run_all(backend, tasks)
    first_steps = [each.job for each in cut if each.stats.steps == 1]
    assert first_steps == [2, 0, 1]
    for job in range(3):
        assert tokens_of(cut, job) == tokens_of(plain, job) != []


@pytest.mark.parametrize("name", ["graph", "llama"])
def test_a_step_is_aborted_only_when_nobody_wants_it(tiny_file, name):
    def cancelled():
        return gone if next(calls) >= 5 else set()

    tasks = [task_of(tiny_file, 60)] * (2 if name == "graph" else 1)
    with loaded(tiny_file, backend=name) as (backend, _):
        gone, calls = {0, 1}, count()
        news = run_all(backend, tasks, cancelled=cancelled)
        assert [type(each) for each in news[len(tasks) :]] == [Failed] * len(tasks)
        assert next(calls) == 6
        gone, calls = {1}, count()
        assert len(tokens_of(run_all(backend, tasks, cancelled=cancelled), 0)) == 8


@pytest.mark.parametrize("where", ["start", "step", "decoder"])
def test_an_exception_fails_only_its_own_request(tiny_file, where):
    good = task_of(tiny_file, 10)
    bad = {
        "start": replace(good, seed=-1),
        "step": replace(good, seed=MISSHAPEN),
        "decoder": replace(
            good, parameters=good.parameters.model_copy(update={"ranking": "unknown"})
        ),
    }[where]
    with loaded(tiny_file) as (backend, _):
        alone = run_all(backend, [good])
        news = run_all(
            backend, [good, bad], replace(method_for(good.parameters), decoder=misshapen)
        )
    assert tokens_of(news, 0) == tokens_of(alone, 0) != []
    (failed,) = (each for each in news if isinstance(each, Failed))
    assert (failed.job, failed.error.code) == (1, "generation_failed")


def misshapen(task, setup):
    """At one seed, this decoder gives its step random numbers of the wrong shape."""
    decoder = decoder_for(task)
    if task.seed == MISSHAPEN:
        spec = SampleSpec(uniforms=np.ones((4, 3)))
        decoder.steps = lambda: iter([replace(bidirectional(task.prompt.tokens), sampling=spec)])
    return decoder


@pytest.mark.parametrize("preset", ["balanced", "exact"])
def test_the_transposed_table_lives_as_long_as_a_request_or_the_server_needs_it(preset):
    with loaded(RANDOM_CANVAS, preset=preset) as (backend, _):
        loop = new_loop(backend, method_for(CanvasParameters()), contexts=3, tokens=256)
        filled = []
        traits = Traits(vocabulary_size=288, end_tokens=frozenset(), step_rows=32)
        for number, (own, steps) in enumerate([("balanced", 9), ("exact", 2), ("exact", 4)]):
            method = CanvasParameters(
                canvas_length=8, canvas_steps=steps, canvas_stability=99
            ).with_preset(own)
            loop.handle(
                starting(
                    number,
                    generate_task(
                        prompt=some_tokens(3, 288),
                        max_tokens=8,
                        seed=0,
                        parameters=method,
                        traits=traits,
                    ),
                    256,
                )
            )
        while loop.busy:
            filled.append(backend._model.table.is_filled)
            loop.step()
        footprint = backend.footprint(256)
    assert filled == [True] * 5 + [preset == "exact"] * 5
    assert footprint.transposed_table.total() == (preset != "exact") * 288 * 32 * 2
