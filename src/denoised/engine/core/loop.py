"""The step loop: choose, run, record. Requests join and leave between steps."""

import time
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial
from typing import Any

from denoised.decoding.decoder import Setup
from denoised.decoding.task import Task
from denoised.engine.core.cache_key import CacheKey
from denoised.engine.core.job import Job
from denoised.engine.core.pool import ContextPool
from denoised.engine.core.prompt_cache import PromptCache
from denoised.engine.core.scheduler import Demand, Scheduler
from denoised.engine.core.step_times import StepTimes
from denoised.engine.messages import Cancel, Failed, FromEngine, Load, Progress, Start
from denoised.errors import RequestError, as_request_error
from denoised.runtime.backend import Backend
from denoised.steps.segment import Output, Segment
from denoised.steps.stats import StepCost, StepStats

Report = Progress | Failed


class Loop:
    def __init__(
        self,
        backend: Backend,
        load: Load,
        send: Callable[[FromEngine], None],
        cancelled: Callable[[], Set[int]] = frozenset,
    ) -> None:
        """`cancelled` is called during a step, for the jobs whose `Cancel` waits to be handled."""
        self._backend = backend
        self._load = load
        self._send = send
        self._cancelled = cancelled
        self._pool = ContextPool(backend, load)
        self._scheduler = Scheduler(backend.layers, self._has_room)
        self._times = StepTimes()
        self._jobs: dict[int, Job] = {}
        self._running: list[int] = []
        self.cache = PromptCache(reports_changes=load.cache_events)
        backend.abort = self._is_step_unwanted

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def handle(self, message: Start | Cancel) -> None:
        if isinstance(message, Start):
            self._start(message)
        else:
            self._end(message.job, None)

    def step(self) -> None:
        demands = {
            number: Demand(rows=len(job.segment.tokens), layers_done=job.layers_done)
            for number, job in self._jobs.items()
        }
        step = self._scheduler.choose(demands)
        self._running = step.jobs
        jobs = [self._jobs[number] for number in step.jobs]
        segments = [job.segment for job in jobs]
        began = time.monotonic()
        # Ending a job may resize the compute buffer, so all outputs are read first.
        reports = self._run(jobs, step.layers)
        if not any(isinstance(report, Failed) for report in reports):
            self._scheduler.record(step, time.monotonic() - began)
        for report in reports:
            self._report(report)
        seconds = time.monotonic() - began
        if not step.layers and _is_usual_step(segments, reports):
            self._times.record(segments, seconds)
        self.cache.count_step(seconds)
        if not any(job.segment.is_prefill for job in self._jobs.values()):
            self.cache.copy_if_due()

    def _start(self, start: Start) -> None:
        began = time.monotonic()
        self.cache.limit_to(start.cache_room)
        key = CacheKey.of(start.task)
        try:
            context = self._pool.lease(start, partial(self.cache.choose, key))
        except Exception as error:
            self._send(Failed(start.job, as_request_error(error)))
            return
        stats = StepStats(context_seconds=time.monotonic() - began)
        job = self._jobs[start.job] = Job(start, context, self.cache, key, stats)
        report = _guarded(job, partial(job.begin, self._load.decoders, self._setup(start.task)))
        if isinstance(report, Progress):
            report = replace(report, slot=self._pool.slot_of(context))
        self._report(report)

    def _setup(self, task: Task[Any]) -> Setup:
        # The cost decides only a draft's length. That can change how rows round, and so a seeded
        # reply, unless the back end is batch-invariant.
        if task.repeatable and not self._backend.is_batch_invariant:
            return Setup()
        return Setup(step_cost=self._step_cost)

    def _step_cost(self, keys: int) -> StepCost:
        batch_size = len(self._jobs) if self._load.batching else 1
        return self._times.cost(keys, batch_size)

    def _has_room(self, segments: int, rows: int) -> bool:
        return self._load.batching and self._backend.has_room(segments, rows)

    def _is_step_unwanted(self) -> bool:
        return bool(self._running) and self._cancelled() >= set(self._running)

    def _run(self, jobs: list[Job], layers: range | None) -> list[Report]:
        began = time.monotonic()
        try:
            outputs = self._compute(jobs, layers)
        except Exception as error:
            if isinstance(error, RequestError) or len(jobs) == 1:
                return [Failed(job.number, as_request_error(error)) for job in jobs]
            # One request may be the cause, so each tries alone. Steps only overwrite K/V.
            return [report for job in jobs for report in self._run([job], None)]
        if layers and not outputs:  # the pass has more layers to go
            jobs[0].layers_done = layers.stop
            jobs[0].add_time(time.monotonic() - began)
            return []
        return [
            _guarded(job, partial(job.record, output, began, batch_size=len(jobs)))
            for job, output in zip(jobs, outputs, strict=True)
        ]

    def _compute(self, jobs: list[Job], layers: range | None) -> list[Output]:
        if not layers:
            return self._backend.run([(job.context, job.segment) for job in jobs])
        (job,) = jobs
        output = self._backend.run_layers(job.context, job.segment, layers)
        return [output] if output else []

    def _report(self, report: Report) -> None:
        self._send(report)
        if isinstance(report, Failed) or report.finish:
            self._end(report.job, report)

    def _end(self, number: int, last_report: Report | None) -> None:
        """Frees a job's context. A job that was cancelled has no last report."""
        job = self._jobs.pop(number, None)
        if not job:
            return
        has_finished = isinstance(last_report, Progress)
        is_sound = has_finished or (last_report is None and job.is_sound)
        if is_sound and not job.start.warm and not self.busy:
            while self.cache.has_backlog:  # the context is about to be freed
                self.cache.copy_some()
        is_cached = self.cache.leave(job.context, stays=is_sound and job.start.warm)
        self._pool.release(job.start, job.context, finished=has_finished, cached=is_cached)


def _is_usual_step(segments: list[Segment], reports: list[Report]) -> bool:
    """A prefill needs no logits, and a job that ends gives back memory. Both take another time."""
    all_go_on = all(isinstance(report, Progress) and not report.finish for report in reports)
    return all_go_on and not any(segment.is_prefill for segment in segments)


def _guarded(job: Job, work: Callable[[], Progress]) -> Report:
    try:
        return work()
    except Exception as error:
        return Failed(job.number, as_request_error(error))
