"""The choice of the next step, with plain numbers."""

from collections import Counter
from dataclasses import replace

import pytest

from denoised.engine.core.scheduler import Demand, Scheduler

LAYERS = 30


def run(demands, steps, *, row=0.0, fixed=0.0, layers=1, most_jobs=16, most_rows=10_000):
    """Gives each step with its seconds. A row costs `row` in a layer. Jobs never end."""
    scheduler = Scheduler(layers, lambda jobs, rows: jobs <= most_jobs and rows <= most_rows)
    demands = dict(demands)
    ran = []
    for _ in range(steps):
        step = scheduler.choose(demands)
        seconds = fixed + row * step.rows * len(step.layers or range(layers))
        scheduler.record(step, seconds)
        if step.layers:
            (job,) = step.jobs
            demands[job] = replace(demands[job], layers_done=step.layers.stop % layers)
        ran.append((step, seconds))
    return ran


def apart(*rows):
    """Jobs of different requests, numbered from 1."""
    return {job: Demand(request=job, rows=count) for job, count in enumerate(rows, 1)}


def choices(count, request=100):
    return {request + index: Demand(request=request, rows=1) for index in range(count)}


def prefill(job=50):
    return {job: Demand(request=job, rows=512, is_prefill=True)}


def steps_of(ran):
    return Counter(job for step, _ in ran for job in step.jobs)


def test_a_long_pass_and_short_steps_get_equal_time():
    ran = run(apart(2000, 4), 200, row=3e-4, layers=LAYERS)
    long, short = (sum(seconds for step, seconds in ran if step.jobs == [job]) for job in (1, 2))
    assert 0.85 < long / short < 1.15
    assert [step.layers for step, _ in ran if step.layers][:3] == [
        range(1),
        range(1, 2),
        range(2, 3),
    ]


def test_long_passes_take_turns():
    ran = run(apart(2000, 900), 4, row=3e-4, layers=LAYERS)
    assert [step.jobs for step, _ in ran] == [[1], [2], [1], [2]]


def test_on_a_fast_device_only_the_first_pass_is_cut():
    ran = run(apart(2000), 4, row=1e-6, layers=LAYERS)
    assert [step.layers for step, _ in ran] == [range(1), range(1, LAYERS), None, None]


def test_what_cannot_be_cut_is_batched_and_those_left_out_go_first():
    ran = run(apart(256, 256, 256), 30, row=1.0, most_jobs=2)
    assert [(step.jobs, step.layers) for step, _ in ran[:2]] == [([1, 2], None), ([1, 3], None)]
    assert steps_of(ran) == {1: 20, 2: 20, 3: 20}


@pytest.mark.parametrize("most_rows", [512, 1024], ids=["apart", "in one step"])
@pytest.mark.parametrize("others", [prefill(), prefill(50) | prefill(51), choices(128)], ids=len)
def test_a_reply_gets_half_of_the_time_beside_costly_work(others, most_rows):
    ran = run(apart(1) | others, 5000, row=0.01, fixed=0.01, most_rows=most_rows)
    own_seconds = steps_of(ran)[1] * 0.02
    assert 0.45 < own_seconds / sum(seconds for _, seconds in ran) < 0.6
    assert steps_of(ran).keys() == {1, *others}


def test_where_a_full_step_costs_no_more_every_step_is_full():
    ran = run(apart(1) | choices(128), 100, fixed=0.01)
    assert steps_of(ran)[1] == 100 and sum(len(step.jobs) < 16 for step, _ in ran) == 1


def test_a_request_with_many_choices_is_not_held_to_the_pace_of_a_prefill():
    ran = run(apart(1) | choices(16) | prefill(), 5000, row=0.01, fixed=0.01, most_rows=512)
    steps = steps_of(ran)
    assert steps[1] > 4 * steps[100] > 4 * 10 * steps[50] > 0


def test_a_step_takes_one_job_of_each_request_before_a_second_of_any():
    ran = run(choices(12, request=100) | choices(20, request=200), 10, fixed=0.01)
    assert all(Counter(job // 100 for job in step.jobs) == {1: 8, 2: 8} for step, _ in ran)


def test_a_new_reply_does_not_wait_for_another_chunk():
    scheduler = Scheduler(1, lambda jobs, rows: rows <= 512)
    scheduler.record(scheduler.choose(prefill()), 5.0)
    short_prompt = {1: Demand(request=1, rows=10, is_prefill=True)}
    assert scheduler.choose(prefill() | short_prompt).jobs == [1]
