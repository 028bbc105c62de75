"""The step loop: choose, run, record. Requests join and leave between steps."""

import time
from collections.abc import Callable
from functools import partial

from denoised.engine.core.job import Job
from denoised.engine.core.pool import ContextPool
from denoised.engine.core.prompt_cache import PromptCache
from denoised.engine.decoders import Decoders
from denoised.engine.messages import Cancel, Failed, FromEngine, Progress, Start
from denoised.errors import RequestError
from denoised.runtime.backend import Backend
from denoised.steps import StepStats


class Loop:
    def __init__(
        self,
        backend: Backend,
        pool: ContextPool,
        send: Callable[[FromEngine], None],
        *,
        batching: bool,
        decoders: Decoders | None = None,
    ) -> None:
        self._backend = backend
        self._pool = pool
        self._send = send
        self._batching = batching
        self._decoders = decoders
        self._jobs: dict[int, Job] = {}  # those that have waited longest for a step are first
        self.cache = PromptCache()

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def handle(self, message: Start | Cancel) -> None:
        if isinstance(message, Cancel):
            self._end(message.job, finished=False)
            return
        began = time.monotonic()
        self.cache.limit_to(message.cache_room)
        try:
            context = self._pool.lease(message)
        except RequestError as error:
            self._send(Failed(message.job, error))
            return
        stats = StepStats(context_seconds=time.monotonic() - began)
        job = self._jobs[message.job] = Job(message, context, self.cache, stats)
        self._report(_guarded(job, partial(job.begin, self._decoders, self._batch_size)))

    def step(self) -> None:
        # Ending a job may resize the compute buffer, so all outputs are read first.
        for news in self._run(self._choose()):
            self._report(news)

    def _report(self, news: Progress | Failed) -> None:
        self._send(news)
        if isinstance(news, Failed) or news.finish:
            self._end(news.job, finished=isinstance(news, Progress))

    def _batch_size(self) -> int:
        return len(self._jobs) if self._batching else 1

    def _choose(self) -> list[Job]:
        chosen, rows = list[int](), 0
        for number, job in self._jobs.items():
            more = rows + len(job.segment.tokens)
            if not chosen or (self._batching and self._backend.has_room(len(chosen) + 1, more)):
                chosen.append(number)
                rows = more
        for number in chosen:
            self._jobs[number] = self._jobs.pop(number)
        # A steady order keeps the graph's shape.
        return [self._jobs[number] for number in sorted(chosen)]

    def _run(self, jobs: list[Job]) -> list[Progress | Failed]:
        began = time.monotonic()
        try:
            outputs = self._backend.run([(job.context, job.segment) for job in jobs])
        except RequestError as error:
            return [Failed(job.start.job, error) for job in jobs]
        pairs = zip(jobs, outputs, strict=True)
        return [_guarded(job, partial(job.record, each, began, len(jobs))) for job, each in pairs]

    def _end(self, number: int, *, finished: bool) -> None:
        if job := self._jobs.pop(number, None):
            self._pool.release(job.start, job.context, finished=finished)


def _guarded(job: Job, work: Callable[[], Progress]) -> Progress | Failed:
    try:
        return work()
    except RequestError as error:
        return Failed(job.start.job, error)
