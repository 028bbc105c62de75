"""The measured cost of a row, on steps whose times the test makes up."""

from dataclasses import replace

import numpy as np
import pytest

from denoised.decoding.speculative.lengths import DraftLengths
from denoised.engine.core.step_times import StepTimes
from denoised.models.description import describe
from denoised.settings import Settings
from denoised.steps.arrays import every_row
from denoised.steps.segment import Attention, Segment
from denoised.steps.stats import StepCost
from harness.backends import loaded, some_tokens
from harness.ggufs import blocks
from harness.tasks import generate_task, method_for, new_loop, starting


def step(rows, keys):
    return Segment(
        tokens=every_row(rows),
        start=keys - rows,
        kv_length=keys,
        attention=Attention.BLOCK,
        outputs=every_row(rows),
    )


def true_cost(keys, batch_size=1):
    """Near that of three layers of Nemotron 3B on two cores."""
    fixed = 7e-3 / batch_size + 4e-7 * keys
    return StepCost(fixed=fixed, row=2e-3 + 2.4e-7 * keys, adapter=0)


def seconds_of(segments, rng):
    costs = (true_cost(s.kv_length, len(segments)).of(len(s.tokens)) for s in segments)
    is_stalled = rng.random() < 0.03
    return sum(costs) * rng.lognormal(sigma=0.05) * (20 if is_stalled else 1)


def test_it_finds_the_costs_in_noisy_batches_of_any_lengths():
    times, rng = StepTimes(), np.random.default_rng(0)
    for _ in range(300):
        shapes = rng.choice([1, 2, 8, 32], 4), rng.choice([200, 3000, 16000], 4)
        segments = list(map(step, *shapes))[: rng.integers(1, 5)]
        times.record(segments, seconds_of(segments, rng))
    for keys in 256, 4096, 16384:
        found, expected = times.cost(keys, batch_size=1), true_cost(keys)
        assert found.row == pytest.approx(expected.row, rel=0.1)
        assert found.fixed == pytest.approx(expected.fixed, rel=0.2)
    assert times.cost(256, batch_size=4).fixed < times.cost(256, batch_size=1).fixed / 3


def drafts(times, keys, steps, seconds):
    """The lengths that a decoder chooses, where seven drafted tokens in a row are right."""
    lengths, chosen = DraftLengths(), []
    for _ in range(steps):
        chosen.append(length := lengths.worth_drafting(31, times.cost(keys, batch_size=1)))
        lengths.record(drafted=length, accepted=min(length, 7))
        segments = [step(length + 1, keys)]
        times.record(segments, seconds(segments[0]))
    return chosen


def test_drafts_follow_the_cost_of_a_row_at_the_present_length():
    def seconds(segment):
        return 1 + len(segment.tokens) * segment.kv_length / 10_000

    times = StepTimes()
    short, long, again = (drafts(times, keys, 60, seconds) for keys in (100, 16000, 100))
    assert min(short[-20:]) >= 7 and max(long[-20:]) == 0 and min(again[-20:]) >= 7


def test_drafts_are_tried_again_once_rows_have_become_cheap():
    times = StepTimes()
    assert not any(drafts(times, 500, 50, lambda segment: len(segment.tokens))[-20:])
    assert min(drafts(times, 500, 2000, lambda _: 1)[-20:]) >= 7


def test_long_drafts_are_given_up_once_rows_have_become_dear():
    times = StepTimes()
    assert np.median(drafts(times, 500, 2000, lambda _: 1)[-200:]) == 31
    later = drafts(times, 500, 1000, lambda segment: len(segment.tokens) / 32)
    assert np.median(later[-100:]) == 0


@pytest.mark.parametrize(
    ("seeded", "is_batch_invariant", "is_measured"),
    [(False, False, True), (True, True, True), (True, False, False)],
)
def test_timing_decides_a_draft_only_where_it_cannot_change_a_seeded_reply(
    tmp_path, monkeypatch, seeded, is_batch_invariant, is_measured
):
    model, rows = describe(path := blocks.write_nemotron(tmp_path / "m.gguf")), []
    traits = replace(model.traits(model.load_vocabulary()), step_rows=512, end_tokens=frozenset())
    task = generate_task(
        prompt=some_tokens(9),
        max_tokens=64,
        seed=0,
        parameters=model.method(Settings()).parameters,
        traits=traits,
        repeatable=seeded,
    )
    monkeypatch.setattr(StepTimes, "cost", lambda *_: StepCost(fixed=0, row=1, adapter=0))
    with loaded(path, step_rows=512) as (backend, _):
        backend.is_batch_invariant, run = is_batch_invariant, backend.run
        backend.run = lambda work: rows.append(len(work[0][1].tokens)) or run(work)
        loop = new_loop(backend, method_for(task.parameters), contexts=1, tokens=256)
        loop.handle(starting(0, task, 256))
        for _ in range(6):
            loop.step()
    assert (set(rows[-4:]) == {1}) == is_measured
    assert loop._times._sums.any()
