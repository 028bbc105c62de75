"""The step loop under load, on a real back end."""

import pytest

from denoised.decoding.task import Task
from denoised.engine.core.loop import Loop
from denoised.engine.core.pool import ContextPool
from denoised.engine.messages import Load, Start
from denoised.models.description import describe
from denoised.runtime.graph_backend import MOST_REQUESTS
from denoised.settings import Settings
from scripts.support.backends import bidirectional, loaded, some_tokens

PROMPT, BLOCK = 10, 16


def last_requests_steps(path, requests, repeatable, **options):
    """How many rows each step of the last request feeds."""
    model, fed = describe(path), []
    sampler = model.method(Settings(**options))
    traits = model.traits(model.load_vocabulary())
    task = Task(some_tokens(PROMPT), 64, 0, sampler, traits, repeatable=repeatable)
    with loaded(path) as (backend, _):
        loop = Loop(backend, ContextPool(backend, Load(requests, 1024)), id, batching=True)
        run = backend.run
        backend.run = lambda work: fed.append(len(work[-1][1].tokens)) or run(work)
        for number in range(requests):
            loop.handle(Start(number, task, number, 1024, 1024))
        for _ in range(8):
            loop.step()
    return fed


def test_load_narrows_the_tail_and_the_window(tiny_file):
    alone, crowded = (last_requests_steps(tiny_file, count, False) for count in (1, 8))
    assert (alone[0], crowded[0]) == (PROMPT + BLOCK + 24, PROMPT + BLOCK + 8)
    assert sum(crowded[1:]) < sum(alone[1:])


def test_a_request_with_a_seed_is_decoded_the_same_under_load(tiny_file):
    assert last_requests_steps(tiny_file, 8, True) == last_requests_steps(tiny_file, 1, True)


def test_load_leaves_what_a_user_has_set(tiny_file):
    first, *later = last_requests_steps(tiny_file, 8, False, tail_length=30, window_length=8)
    assert (first, min(later)) == (PROMPT + BLOCK + 30, 8)


@pytest.mark.parametrize("requests", [2, MOST_REQUESTS])
def test_a_full_batch_needs_no_more_compute_buffer_than_is_reserved(tiny_file, requests):
    with loaded(tiny_file, 1024) as (backend, context):
        reserved, trial = (
            backend.footprint(1024).compute_buffer.at(1024),
            backend._new_buffers(1024),
        )
        work = [(context, bidirectional(some_tokens(1024 // requests), 0, 1024))] * requests
        backend._build(trial, work, trial.layers.new_graph())
        needed = trial.layers.measure() + trial.store.sizes()
        trial.free()
    assert needed.total() <= reserved.total()
