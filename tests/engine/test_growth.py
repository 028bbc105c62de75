"""Jobs that grow, are evicted and share a prefix, on real back ends, against the plain path."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from denoised.engine.messages import Evict, Failed, Grant, Progress, Resume, Start, Truncate, Wanted
from denoised.errors import OutOfMemory
from denoised.models.description import describe
from denoised.runtime.compute_buffers import ComputeBuffers
from denoised.runtime.graph_backend import GraphBackend
from denoised.settings import Settings
from harness.backends import loaded, some_tokens
from harness.ggufs import blocks
from harness.ggufs.tiny import write_masked
from harness.tasks import generate_task, new_loop, starting
from tests.support.recorded import RANDOM_CANVAS

WARM_TOKENS, PROMPT, LIMIT = 256, 200, 330
SAMPLED = {"temperature": 0.8, "block_steps": 3, "draft_length": 3}
CASES = {
    "llada": (write_masked, {"diffusion_steps": 90}),
    "llada, fast": (write_masked, {"diffusion_steps": 90, "preset": "fast"}),
    "dream": (lambda path: write_masked(path, "dream"), {"diffusion_steps": 60}),
    "llada2.0": (lambda path: blocks.write_llada2(path, "2.0"), {}),
    "llada2.2": (lambda path: blocks.write_llada2(path, "2.2"), {}),
    "nemotron": (blocks.write_nemotron, {}),
    "nemotron, blocks": (blocks.write_nemotron, {"self_speculation": False}),
    "canvas": (lambda path: RANDOM_CANVAS, {"canvas_length": 32, "canvas_steps": 3}),
}


class Rig:
    def __init__(self, path, backend, options):
        model = describe(path)
        settings = Settings(n_ubatch=96, **SAMPLED | options)
        method = model.method(settings)
        traits = model.traits(model.load_vocabulary())
        self.task = generate_task(
            prompt=some_tokens(PROMPT, 280),
            max_tokens=LIMIT,
            seed=5,
            parameters=method.parameters,
            traits=replace(traits, step_rows=model.step_rows(settings), end_tokens=frozenset()),
            top_logprobs=0,
        )
        self.reports = []
        self.loop = new_loop(backend, method, self.reports.append, contexts=2, tokens=WARM_TOKENS)
        self.prefilled = 0
        run = backend.run

        def counting(work):
            self.prefilled += sum(len(segment.tokens) for _, segment in work if segment.is_prefill)
            return run(work)

        backend.run = counting

    def finish(self):
        while self.loop.busy:
            self.loop.step()

    def reply(self, job=0):
        """Returns its tokens, and their logprobs."""
        assert not any(isinstance(report, Failed) for report in self.reports)
        own = [
            report for report in self.reports if isinstance(report, Progress) and report.job == job
        ]
        pairs = [pair for report in own for pair in report.tokens]
        return [token for token, _ in pairs], np.array([found.logprob for _, found in pairs])

    def plain(self, task=None):
        self.reports.clear()
        self.prefilled = 0
        self.loop.handle(starting(0, task or self.task, 1024, warm=False))
        self.finish()
        return self.reply()

    def growing(self, task=None, evict_every=None, may_copy=True):
        """Starts in a warm context, and gets only what each step needs."""
        self.reports.clear()
        self.prefilled = 0
        grant = Grant(
            warm=True,
            context_tokens=0,
            needed_tokens=WARM_TOKENS,
            may_copy=may_copy,
            cache_room=1 << 30,
        )
        self.loop.handle(Start(job=0, task=task or self.task, grant=grant))
        evicted_at = 0
        while self.loop.busy:
            last = self.reports[-1]
            if isinstance(last, Wanted) and last.grant == grant.serial:
                assert not self.loop.can_step
                grant = replace(
                    grant,
                    warm=False,
                    context_tokens=last.tokens,
                    needed_tokens=last.tokens,
                    serial=grant.serial + 1,
                )
                self.loop.handle(Resume(0, grant))
            elif (
                evict_every
                and getattr(last, "stats", None)
                and last.stats.steps >= evicted_at + evict_every
            ):
                evicted_at = last.stats.steps
                self.loop.handle(Evict(0))
                assert not self.loop.can_step
                self.loop.handle(Resume(0, grant))
            else:
                self.loop.step()
        assert grant.serial == 2
        return self.reply()


@contextmanager
def rigged(case, folder, **placement):
    write, options = CASES[case]
    path = write(folder / "m.gguf")
    with loaded(path, step_rows=96, threads=1, **placement) as (backend, _):
        yield Rig(path, backend, options)


@pytest.fixture
def rig(request, tmp_path):
    with rigged(request.param, tmp_path) as rig:
        yield rig


def assert_same(found, plain, tolerance=1e-3):
    assert found[0] == plain[0] and len(plain[0]) == LIMIT
    assert np.abs(found[1] - plain[1]).max() <= tolerance


@pytest.mark.parametrize("rig", CASES, indirect=True)
def test_a_reply_that_grows_or_is_evicted_is_the_same_reply(rig):
    plain = rig.plain()
    prefilled = rig.prefilled
    assert_same(rig.growing(), plain)
    assert rig.prefilled == prefilled
    assert_same(rig.growing(may_copy=False), plain)
    assert_same(rig.growing(evict_every=1 + rig.reports[-1].stats.steps // 8), plain)
    assert rig.prefilled > prefilled


@pytest.mark.parametrize("rig", ["llada2.0", "nemotron", "canvas"], indirect=True)
def test_an_evicted_job_takes_its_prompt_from_the_cache(rig):
    task = replace(rig.task, cache_owner="")
    plain = rig.plain()
    every = 1 + rig.reports[-1].stats.steps // 4
    rig.growing(evict_every=every)
    without_cache = rig.prefilled
    assert_same(rig.growing(task, evict_every=every), plain)
    assert rig.prefilled <= without_cache - 3 * 192


@pytest.mark.parametrize("rig", ["nemotron", "canvas"], indirect=True)
def test_a_job_that_is_evicted_in_its_prefill_goes_on_from_there(rig):
    task = replace(rig.task, prompt=rig.task.prompt.extended([9] * 400), cache_owner="")
    plain = rig.plain(replace(task, cache_owner=None))
    start = starting(0, task, 1024, warm=False, cache_room=1 << 30)
    rig.reports.clear()
    rig.loop.handle(start)
    rig.loop.step()
    rig.loop.handle(Evict(0))
    rig.loop.handle(replace(start, job=1))  # which caches more than the first has prefilled
    while rig.loop.can_step:
        rig.loop.step()
    rig.loop.handle(Resume(0, start.grant))
    rig.finish()
    assert_same(rig.reply(0), plain)


@pytest.mark.parametrize("owner", ["", None], ids=["cached", "uncached"])
@pytest.mark.parametrize("rig", ["llada2.0", "nemotron", "canvas"], indirect=True)
def test_jobs_that_start_together_prefill_what_they_share_once(rig, owner):
    shared = rig.task.prompt.extended(some_tokens(440, 280, 2).tolist())
    tasks = [
        replace(rig.task, prompt=shared.extended([20 + job] * 100), max_tokens=8, seed=job)
        for job in range(4)
    ]
    plain = [rig.plain(task) for task in tasks]
    alone = rig.prefilled
    rig.reports.clear()
    rig.prefilled = 0
    for job, task in enumerate(tasks):
        rig.loop.handle(
            starting(job, replace(task, cache_owner=owner, request=7), 1024, warm=False)
        )
    rig.finish()
    assert rig.prefilled == 4 * alone - 3 * len(shared)
    for job, (tokens, logprobs) in enumerate(plain):
        assert rig.reply(job)[0] == tokens
        assert np.abs(rig.reply(job)[1] - logprobs).max() < 1e-3


@pytest.mark.parametrize("rig", ["nemotron"], indirect=True)
@pytest.mark.parametrize(
    "others", [{"cache_owner": "b"}, {"cache_owner": None, "request": 2}], ids=["owner", "request"]
)
def test_running_jobs_share_nothing_across_owners_or_uncached_requests(rig, others):
    first = replace(rig.task, max_tokens=8, cache_owner=others["cache_owner"] and "a", request=1)
    rig.loop.handle(starting(0, first, 256))
    rig.loop.handle(starting(1, replace(first, **others), 256))
    rig.finish()
    assert rig.prefilled == 2 * (PROMPT - 1)


@pytest.mark.parametrize("rig", ["nemotron"], indirect=True)
def test_a_job_that_waits_for_a_prefix_goes_on_when_the_other_is_evicted(rig):
    task = replace(rig.task, max_tokens=8, cache_owner="")
    for job in range(2):
        rig.loop.handle(starting(job, task, 256))
    rig.loop.handle(Evict(0))
    while rig.loop.can_step:
        rig.loop.step()
    assert len(rig.reply(1)[0]) == 8


@pytest.mark.parametrize("rig", ["nemotron"], indirect=True)
def test_a_context_that_the_device_refuses_pauses_its_job(rig, monkeypatch):
    def refusing(*_):
        raise OutOfMemory("no room")

    plain = rig.plain()
    rig.reports.clear()
    rig.loop.handle(starting(0, rig.task, WARM_TOKENS))
    while rig.loop.can_step:
        rig.loop.step()
    grant = Grant(warm=False, context_tokens=1024, needed_tokens=1024, may_copy=True)
    with monkeypatch.context() as patch:
        patch.setattr(GraphBackend, "new_contexts", refusing)
        rig.loop.handle(Resume(0, grant))
    assert rig.reports[-1].refusal and not rig.loop.can_step
    rig.loop.handle(Resume(0, grant))
    rig.finish()
    assert_same(rig.reply(), plain)


@pytest.mark.parametrize("rig", ["nemotron"], indirect=True)
def test_a_truncated_job_keeps_what_it_wrote_and_fails_if_that_is_nothing(rig):
    error = OutOfMemory("no room")
    for job, steps in enumerate([1, 9]):
        rig.loop.handle(starting(job, rig.task, WARM_TOKENS))
        for _ in range(steps):
            rig.loop.step()
        rig.loop.handle(Truncate(job, error))
    assert Failed(0, error) in rig.reports
    assert rig.reports[-1].finish == "length" and not rig.loop.busy


@pytest.mark.parametrize("case", ["llada, fast", "nemotron", "canvas"])
def test_on_a_gpu_too(case, tmp_path, two_gpus):
    with rigged(case, tmp_path, n_gpu_layers="all", device=two_gpus.names[0]) as rig:
        plain = rig.plain()
        assert_same(rig.growing(), plain, tolerance=0.05)
        evicted, _ = rig.growing(evict_every=1 + rig.reports[-1].stats.steps // 4)
        # A prefill rounds otherwise than the steps did, which can tip a draw.
        assert evicted[:100] == plain[0][:100] and len(evicted) == LIMIT


@pytest.mark.parametrize("rig", ["nemotron"], indirect=True)
def test_on_a_cpu_a_fresh_context_runs_the_graphs_of_any_other(rig, monkeypatch):
    task = replace(rig.task, max_tokens=8, parameters=rig.task.parameters.changed(draft_length=0))

    def reply():
        rig.loop.handle(starting(0, task, WARM_TOKENS, warm=False))
        rig.finish()

    reply()
    monkeypatch.setattr(ComputeBuffers, "build", lambda *_: pytest.fail("a graph was built"))
    reply()
    assert len(rig.reply()[0]) == 16
