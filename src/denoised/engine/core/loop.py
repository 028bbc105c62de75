"""The step loop: choose, run, record. Requests join and leave between steps."""

import time
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial

from denoised.decoding.method import Setup
from denoised.decoding.task import Task
from denoised.engine.core.job import Job
from denoised.engine.core.pool import ContextPool
from denoised.engine.core.prompt_cache import PromptCache, block_names
from denoised.engine.core.scheduler import Schedule
from denoised.engine.core.step_times import StepTimes
from denoised.engine.decoders import Decoders
from denoised.engine.messages import Cancel, Failed, FromEngine, Progress, Start
from denoised.errors import RequestError, as_request_error
from denoised.runtime.backend import Backend
from denoised.steps.segment import Output, Segment
from denoised.steps.stats import StepCost, StepStats


class Loop:
    def __init__(
        self,
        backend: Backend,
        pool: ContextPool,
        send: Callable[[FromEngine], None],
        decoders: Decoders | None = None,
        cancelled: Callable[[], Set[int]] = frozenset,
        *,
        batching: bool,
        cache_events: bool = False,
    ) -> None:
        """`cancelled` is called during a step, for the jobs whose `Cancel` waits to be handled."""
        self._backend = backend
        self._pool = pool
        self._send = send
        self._batching = batching
        self._decoders = decoders
        self._jobs: dict[int, Job] = {}
        self._schedule = Schedule(
            backend.layers, backend.has_room if batching else lambda *_: False
        )
        self._times = StepTimes()
        self._running: list[int] = []
        backend.abort = lambda: bool(self._running) and cancelled() >= set(self._running)
        self.cache = PromptCache(reports_changes=cache_events)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def handle(self, message: Start | Cancel) -> None:
        if isinstance(message, Cancel):
            self._end(message.job, None)
            return
        began = time.monotonic()
        self.cache.limit_to(message.cache_room)
        task, names = message.task, list[bytes]()
        if task.cache_owner is not None:
            names = block_names(task.cache_owner, task.cacheable, task.method.prefix_unit)
        try:
            context = self._pool.lease(message, partial(self.cache.choose, names))
        except Exception as error:
            self._send(Failed(message.job, as_request_error(error)))
            return
        stats = StepStats(context_seconds=time.monotonic() - began)
        job = self._jobs[message.job] = Job(message, context, self.cache, stats)
        news = _guarded(job, partial(job.begin, names, self._decoders, self._setup(task)))
        if isinstance(news, Progress):
            news = replace(news, slot=self._pool.slot_of(context))
        self._report(news)

    def step(self) -> None:
        wanted = {n: (len(job.segment.tokens), job.layers_done) for n, job in self._jobs.items()}
        self._running, layers = self._schedule.choose(wanted)
        jobs = [self._jobs[number] for number in self._running]
        segments = [job.segment for job in jobs]
        began = time.monotonic()
        # Ending a job may resize the compute buffer, so all outputs are read first.
        results = self._run(jobs, layers)
        for news in results:
            self._report(news)
        seconds = time.monotonic() - began
        if not layers and _is_usual_step(segments, results):
            self._times.record(segments, seconds)
        self.cache.earn(seconds)
        if not any(job.segment.is_prefill for job in self._jobs.values()):
            self.cache.spend()

    def _report(self, news: Progress | Failed) -> None:
        self._send(news)
        if isinstance(news, Failed) or news.finish:
            self._end(news.job, news)

    def _setup(self, task: Task) -> Setup:
        # The cost decides only a draft's length. That can change how rows round, and so a seeded
        # reply, unless the back end is batch-invariant.
        if task.repeatable and not self._backend.is_batch_invariant:
            return Setup()
        return Setup(step_cost=self._step_cost)

    def _step_cost(self, keys: int) -> StepCost:
        return self._times.cost(keys, len(self._jobs) if self._batching else 1)

    def _run(self, jobs: list[Job], layers: range | None) -> list[Progress | Failed]:
        began = time.monotonic()
        try:
            outputs = self._compute(jobs, layers)
        except Exception as error:
            if isinstance(error, RequestError) or len(jobs) == 1:
                return [Failed(job.start.job, as_request_error(error)) for job in jobs]
            # One request may be the cause, so each tries alone. Steps only overwrite K/V.
            return [news for job in jobs for news in self._run([job], None)]
        seconds = time.monotonic() - began
        self._schedule.took(seconds, sum(len(job.segment.tokens) for job in jobs), layers)
        if layers and not outputs:
            jobs[0].layers_done = layers.stop
            jobs[0].spent(seconds)
            return []
        pairs = zip(jobs, outputs, strict=True)
        return [_guarded(job, partial(job.record, each, began, len(jobs))) for job, each in pairs]

    def _compute(self, jobs: list[Job], layers: range | None) -> list[Output]:
        work = [(job.context, job.segment) for job in jobs]
        if not layers:
            return self._backend.run(work)
        return [output] if (output := self._backend.run_layers(*work[0], layers)) else []

    def _end(self, number: int, news: Progress | Failed | None) -> None:
        """Takes the job's last news, or None if it was cancelled."""
        if not (job := self._jobs.pop(number, None)):
            return
        finished = isinstance(news, Progress)
        is_sound = finished or (not news and job.is_sound)
        while is_sound and not job.start.warm and not self.busy and self.cache.has_backlog:
            self.cache.download_some()  # before the context is freed
        cached = self.cache.leave(job.context, stays=is_sound and job.start.warm)
        self._pool.release(job.start, job.context, finished=finished, cached=cached)


def _is_usual_step(segments: list[Segment], results: list[Progress | Failed]) -> bool:
    """A prefill needs no logits, and a job that ends gives back memory. Both take another time."""
    all_go_on = all(isinstance(news, Progress) and not news.finish for news in results)
    return all_go_on and not any(segment.is_prefill for segment in segments)


def _guarded(job: Job, work: Callable[[], Progress]) -> Progress | Failed:
    try:
        return work()
    except Exception as error:
        return Failed(job.start.job, as_request_error(error))
