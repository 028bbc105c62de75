"""The step loop: choose, run, record. Requests join, grow, pause and leave between steps."""

import time
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial
from typing import TypeVar

from denoised.decoding.decoder import Setup
from denoised.engine.core.contexts import JobContexts
from denoised.engine.core.images import JobImages
from denoised.engine.core.job import Job
from denoised.engine.core.scheduler import PART_SECONDS, Demand, Scheduler, Step
from denoised.engine.core.step_times import StepTimes
from denoised.engine.messages import (
    Evict,
    Failed,
    FromEngine,
    Load,
    Progress,
    Resume,
    Start,
    ToJob,
    Truncate,
    Wanted,
)
from denoised.errors import OutOfMemory, RequestError, as_request_error
from denoised.runtime.backend import Backend, Context
from denoised.steps.segment import Output, Segment
from denoised.steps.stats import StepCost

Report = Progress | Failed
Result = TypeVar("Result")

_LEAST_SHARED_BLOCKS = 4  # a job prefills fewer itself, and does not wait for another to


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
        self._contexts = JobContexts(backend, load)
        self._images = JobImages(backend.image_encoder)
        self._scheduler = Scheduler(backend.layers, self._has_room)
        self._times = StepTimes()
        self._jobs: dict[int, Job] = {}
        self._running: list[int] = []
        self.cache = self._contexts.cache
        backend.abort = self._is_step_unwanted

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def can_step(self) -> bool:
        return any(job.can_step for job in self._jobs.values())

    def handle(self, message: ToJob) -> None:
        if isinstance(message, Start):
            self._jobs[message.job] = Job(message)
        job = self._jobs.get(message.job)
        if not job:
            return
        match message:
            case Start() | Resume():
                job.grant = message.grant
                self._provide(job)
            case Evict():
                self._contexts.take_away(job)
            case Truncate():
                self._report(
                    job.truncate() if job.has_written else Failed(job.number, message.error)
                )
            case _:
                self._end(job, None)
        self._fill_new_contexts()

    def step(self) -> None:
        demands = {number: self._demand(job) for number, job in self._jobs.items() if job.can_step}
        step = self._scheduler.choose(demands)
        if demands[step.jobs[0]].needs_image:
            self._encode(step)
            return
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
        self._fill_new_contexts()
        self.cache.count_step(seconds)
        if not any(demand.is_prefill for demand in demands.values()):
            self.cache.copy_if_due()

    def _demand(self, job: Job) -> Demand:
        return Demand(
            request=job.request,
            rows=len(job.segment.tokens),
            is_prefill=job.segment.is_prefill,
            layers_done=job.layers_done,
            needs_image=self._images.missing(job) is not None,
        )

    def _encode(self, step: Step) -> None:
        """Takes a turn at the image that a job's next segment needs."""
        job = self._jobs[step.jobs[0]]
        span = self._images.missing(job)
        assert span
        began = time.monotonic()
        failure = _guarded(job, partial(self._images.advance, job, span, PART_SECONDS))
        seconds = time.monotonic() - began
        job.stats.prefill_seconds += seconds
        self._scheduler.record(step, seconds)
        self._report(failure or job.report())  # which also shows that the engine is not hung

    def _provide(self, job: Job) -> None:
        try:
            self._contexts.provide(job)
        except OutOfMemory as refusal:
            self._contexts.take_away(job)
            self._send(Wanted(job=job.number, grant=job.grant.serial, refusal=refusal))
        except Exception as error:
            self._report(Failed(job.number, as_request_error(error)))
        else:
            self._ask_to_grow(job)

    def _fill_new_contexts(self) -> None:
        """Makes ready each job with an empty context, unless another is prefilling its prompt."""
        for job in [job for job in self._jobs.values() if job.lease and not job.is_ready]:
            if not self._awaits_prefix(job):
                report = _guarded(job, partial(self._fill, job))
                if report:
                    self._report(report)

    def _awaits_prefix(self, job: Job) -> bool:
        for other in self._jobs.values():
            if other.can_step and other.segment.is_prefill:
                to_come = job.key.shared_with(other.key.names) - job.key.blocks_in(
                    other.segment.start
                )
                if to_come >= (1 if job.has_waited else _LEAST_SHARED_BLOCKS):
                    job.has_waited = True
                    return True
        return False

    def _fill(self, job: Job) -> Progress | None:
        prefilled = self._contexts.restore(job)
        if job.has_begun:
            job.rebuild(prefilled)
            return None
        progress = job.begin(self._load.decoders, self._setup(job, prefilled))
        return replace(progress, slot=self._contexts.pool.slot_of(_context(job)))

    def _setup(self, job: Job, prefilled: int) -> Setup:
        # The cost decides only a draft's length. That can change how rows round, and so a seeded
        # reply, unless the back end is batch-invariant.
        if job.task.repeatable and not self._backend.is_batch_invariant:
            return Setup(prefilled=prefilled)
        return Setup(prefilled=prefilled, step_cost=self._step_cost)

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
            _guarded(job, partial(self._record, job, output, began, len(jobs)))
            for job, output in zip(jobs, outputs, strict=True)
        ]

    def _compute(self, jobs: list[Job], layers: range | None) -> list[Output]:
        work = [
            (_context(job), job.task.prompt.with_media(job.segment, job.embeddings)) for job in jobs
        ]
        for context, segment in work:
            self.cache.save_from(context, segment)
        if not layers:
            return self._backend.run(work)
        ((context, segment),) = work
        output = self._backend.run_layers(context, segment, layers)
        return [output] if output else []

    def _record(self, job: Job, output: Output, began: float, batch_size: int) -> Progress:
        self._contexts.keep(job, job.segment)
        return job.record(output, began, batch_size)

    def _report(self, report: Report) -> None:
        self._send(report)
        job = self._jobs[report.job]
        if isinstance(report, Failed) or report.finish:
            self._end(job, report)
        else:
            self._ask_to_grow(job)

    def _ask_to_grow(self, job: Job) -> None:
        if job.must_grow:
            wanted = Wanted(
                job=job.number,
                grant=job.grant.serial,
                tokens=job.next_own.kv_length,
                has_cache=self._contexts.tokens_to_copy(job) > 0,
            )
            self._send(wanted)

    def _end(self, job: Job, last_report: Report | None) -> None:
        """Frees a job's context. A job that was cancelled has no last report."""
        del self._jobs[job.number]
        self._images.abandon_unless_for(self._jobs.values())
        finished = isinstance(last_report, Progress)
        self._contexts.take_away(job, finished=finished, failed=isinstance(last_report, Failed))


def _context(job: Job) -> Context:
    assert job.lease
    return job.lease.context


def _is_usual_step(segments: list[Segment], reports: list[Report]) -> bool:
    """A prefill needs no logits, and a job that ends gives back memory. Both take another time."""
    all_go_on = all(isinstance(report, Progress) and not report.finish for report in reports)
    return all_go_on and not any(segment.is_prefill for segment in segments)


def _guarded(job: Job, work: Callable[[], Result]) -> Result | Failed:
    try:
        return work()
    except Exception as error:
        return Failed(job.number, as_request_error(error))
