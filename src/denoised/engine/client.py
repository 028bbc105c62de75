"""The HTTP process's side of the engine: starts it, gives it jobs, and sorts its news."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from itertools import count
from typing import NoReturn, TypeVar

from denoised.decoding.task import Task
from denoised.engine.child import Child
from denoised.engine.messages import (
    Cancel,
    Failed,
    Load,
    Measured,
    Planned,
    Progress,
    Ready,
    Refused,
    Start,
)
from denoised.errors import EngineLost, RequestError, StartupError
from denoised.footprint import GpuReading
from denoised.runtime.backend import Backend

Expected = TypeVar("Expected", Planned, Ready)


class Engine:
    def __init__(
        self,
        plan: Callable[[], Backend],
        longest: int,
        measured: Callable[[list[GpuReading]], None],
    ) -> None:
        self._measured = measured
        self._child = Child(plan, longest)
        self._numbers = count(1)
        self._jobs: dict[int, asyncio.Queue[Progress | RequestError]] = {}

    async def planned(self) -> Planned:
        planned = await self._expect(Planned)
        self._measured(planned.gpus)
        return planned

    async def load(self, load: Load) -> Ready:
        self._child.send(load)
        return await self._expect(Ready)

    async def generate(
        self, task: Task, slot: int | None, context_tokens: int, needed_tokens: int
    ) -> AsyncGenerator[Progress, None]:
        """Closing this cancels the job. The engine reads in order, so its context is free then."""
        job = next(self._numbers)
        inbox = self._jobs[job] = asyncio.Queue()
        self._child.send(Start(job, task, slot, context_tokens, needed_tokens))
        try:
            while True:
                news = await inbox.get()
                if isinstance(news, RequestError):
                    raise news
                yield news
                if news.finish:
                    return
        finally:
            del self._jobs[job]
            self._child.send(Cancel(job))

    async def serve(self) -> NoReturn:
        """Passes news to the jobs until the engine is lost."""
        try:
            while True:
                news = await self._child.receive()
                if isinstance(news, Measured):
                    self._measured(news.gpus)
                elif isinstance(news, Progress | Failed) and news.job in self._jobs:
                    self._jobs[news.job].put_nowait(
                        news.error if isinstance(news, Failed) else news
                    )
        except EngineLost as lost:
            for inbox in self._jobs.values():
                inbox.put_nowait(EngineLost(lost.message))
            raise

    async def stop(self) -> None:
        await self._child.stop()

    async def _expect(self, kind: type[Expected]) -> Expected:
        try:
            message = await self._child.receive()
        except EngineLost as lost:
            raise StartupError(
                f"{lost} while loading; check the free memory, or try -ngl 0 or --backend llama"
            ) from None
        if isinstance(message, kind):
            return message
        if isinstance(message, Refused) and isinstance(message.error, StartupError):
            raise message.error
        reason = message.error if isinstance(message, Refused) else message
        raise StartupError(f"cannot load the model: {reason}; try a lower -ngl or a smaller pool")
