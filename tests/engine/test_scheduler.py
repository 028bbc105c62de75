"""The choice of the next step, with plain numbers."""

from denoised.engine.core.scheduler import Demand, Scheduler

LAYERS = 30


def run(jobs, seconds_a_row, steps, layers=LAYERS):
    """Gives what each step ran. A finished pass starts again."""
    scheduler = Scheduler(layers, lambda count, _: count <= 2)
    done = dict.fromkeys(jobs, 0)
    ran = []
    for _ in range(steps):
        step = scheduler.choose(
            {job: Demand(rows=rows, layers_done=done[job]) for job, rows in jobs.items()}
        )
        seconds = step.rows * len(step.layers or range(layers)) * seconds_a_row
        scheduler.record(step, seconds)
        if step.layers:
            done[step.jobs[0]] = step.layers.stop % layers
        ran.append((step.jobs, step.layers, seconds))
    return ran


def test_a_long_pass_and_short_steps_get_equal_time():
    ran = run({1: 2000, 2: 4}, 3e-4, 200)
    long, short = (sum(seconds for jobs, _, seconds in ran if jobs == [job]) for job in (1, 2))
    assert 0.85 < long / short < 1.15
    assert [part for _, part, _ in ran if part][:3] == [range(1), range(1, 2), range(2, 3)]


def test_long_passes_take_turns():
    assert [jobs for jobs, *_ in run({1: 2000, 2: 900}, 3e-4, 4)] == [[1], [2], [1], [2]]


def test_on_a_fast_device_only_the_first_pass_is_cut():
    ran = run({1: 2000}, 1e-6, 4)
    assert [part for _, part, _ in ran] == [range(1), range(1, LAYERS), None, None]


def test_what_cannot_be_cut_is_batched_and_those_left_out_go_first():
    ran = run({1: 256, 2: 256, 3: 256}, 1.0, 30, layers=1)
    assert [(jobs, part) for jobs, part, _ in ran[:2]] == [([1, 2], None), ([1, 3], None)]
    assert [sum(job in jobs for jobs, *_ in ran) for job in (1, 2, 3)] == [20, 20, 20]
