"""The step loop: choose, run, record."""

import time
from collections.abc import Callable
from dataclasses import replace

from denoised.decoding.decoder import decoder_for
from denoised.engine.messages import Cancel, Effort, Failed, FromEngine, Progress, Start
from denoised.engine.pool import ContextPool
from denoised.errors import RequestError
from denoised.runtime.backend import Backend, Context
from denoised.steps import Attention, Output, Rows


class _Job:
    def __init__(self, start: Start, context: Context) -> None:
        self.start = start
        self.context = context
        self.effort = Effort()
        self._decoder = decoder_for(start.task)
        self._steps = self._decoder.steps()
        self.rows: Rows = next(self._steps)

    def record(self, output: Output, began: float) -> Progress:
        encoding = self.rows.attention is Attention.CAUSAL
        reply, finish = self._decoder.reply, None
        try:
            self.rows = self._steps.send(output)
        except StopIteration:
            finish = reply.finish
        if encoding:
            self.effort.encoding_seconds += time.monotonic() - began
        else:
            self.effort.denoising_seconds += time.monotonic() - began
            self.effort.steps += 1
        self.effort.blocks = reply.blocks
        return Progress(self.start.job, replace(self.effort), *reply.take_new(), finish)


class Loop:
    def __init__(
        self, backend: Backend, pool: ContextPool, send: Callable[[FromEngine], None]
    ) -> None:
        self._backend = backend
        self._pool = pool
        self._send = send
        self._jobs: dict[int, _Job] = {}  # in the order of their turns

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def handle(self, message: Start | Cancel) -> None:
        if isinstance(message, Cancel):
            self._end(message.job, finished=False)
            return
        began = time.monotonic()
        try:
            job = _Job(message, self._pool.lease(message))
        except RequestError as error:
            self._send(Failed(message.job, error))
            return
        job.effort.context_seconds = time.monotonic() - began
        self._jobs[message.job] = job
        self._send(Progress(message.job, replace(job.effort)))

    def step(self) -> None:
        number = next(iter(self._jobs))
        job = self._jobs[number] = self._jobs.pop(number)
        began = time.monotonic()
        news: Progress | Failed
        try:
            (output,) = self._backend.run([(job.context, job.rows)])
            news = job.record(output, began)
        except RequestError as error:
            news = Failed(number, error)
        self._send(news)
        if isinstance(news, Failed) or news.finish:
            self._end(number, finished=isinstance(news, Progress))

    def _end(self, number: int, *, finished: bool) -> None:
        if job := self._jobs.pop(number, None):
            self._pool.release(job.start, job.context, finished=finished)
