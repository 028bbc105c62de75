"""The step loop: choose, run, record. Requests join and leave between steps."""

import time
from collections.abc import Callable

from denoised.engine.core.job import Job
from denoised.engine.core.pool import ContextPool
from denoised.engine.core.prompt_cache import PromptCache
from denoised.engine.messages import Cancel, Failed, FromEngine, Progress, Start
from denoised.errors import RequestError
from denoised.grammar.matchers import Matchers
from denoised.runtime.backend import Backend


class Loop:
    def __init__(
        self,
        backend: Backend,
        pool: ContextPool,
        send: Callable[[FromEngine], None],
        *,
        batching: bool,
        matchers: Matchers | None = None,
    ) -> None:
        self._backend = backend
        self._pool = pool
        self._send = send
        self._batching = batching
        self._matchers = matchers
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
        seconds = time.monotonic() - began
        job = self._jobs[message.job] = Job(message, context, self.cache, self._matchers)
        job.stats.context_seconds = seconds
        self._report(job.begin(self._batch_size()))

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
        began, running = time.monotonic(), self._batch_size()
        try:
            outputs = self._backend.run([(job.context, job.segment) for job in jobs])
        except RequestError as error:
            return [Failed(job.start.job, error) for job in jobs]
        pairs = zip(jobs, outputs, strict=True)
        return [job.record(output, began, len(jobs), running) for job, output in pairs]

    def _end(self, number: int, *, finished: bool) -> None:
        if job := self._jobs.pop(number, None):
            self._pool.release(job.start, job.context, finished=finished)
