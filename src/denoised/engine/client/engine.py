"""The HTTP process's side of the engine: starts it, gives it jobs, and sorts its news."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import NoReturn, TypeVar

from denoised.engine.client.child import Child
from denoised.engine.messages import (
    CacheChanged,
    Cancel,
    Failed,
    FromEngine,
    Load,
    Measured,
    Planned,
    Progress,
    Ready,
    Refused,
    Start,
)
from denoised.errors import EngineLost, RequestError, StartupError
from denoised.host import system
from denoised.host.footprint import GpuReading
from denoised.runtime.backend import Backend

Expected = TypeVar("Expected", Planned, Ready)

_TICK_SECONDS = 0.25
_IDLE_SILENCE_SECONDS = 20.0  # an idle engine reports twice a second


class Engine:
    _child: Child

    def __init__(
        self,
        longest: int,
        load_timeout: float,
        step_timeout: float,
        measured: Callable[[list[GpuReading], int], None],
        check_file: Callable[[], None],
    ) -> None:
        """`measured` gets the GPUs' readings, and the size of the prompt cache.

        `check_file` raises `FileOverwritten`, which ends loading and serving.
        """
        self._longest = longest
        self._check_file = check_file
        self._load_timeout = load_timeout
        self._step_timeout = step_timeout
        self._measured = measured
        self._jobs: dict[int, asyncio.Queue[Progress | RequestError]] = {}
        self._idle = True
        self.on_cache_change: Callable[[CacheChanged], None] = lambda _: None
        self.ready = False
        self.has_served = False  # this process has finished a job

    def spawn(self, plan: Callable[[], Backend]) -> None:
        try:
            self._child = Child(plan, self._longest)
        except OSError as error:
            raise StartupError(f"cannot start the engine: {system.reason(error)}") from None
        self._idle, self.has_served = True, False

    async def planned(self) -> Planned:
        planned = await self._expect(Planned)
        self._measured(planned.gpus, 0)
        return planned

    async def load(self, load: Load) -> Ready:
        self._child.send(load)
        ready = await self._expect(Ready)
        self.ready = True
        return ready

    async def generate(
        self, start: Start, allocated: Callable[[], None]
    ) -> AsyncGenerator[Progress, None]:
        """Calls `allocated` whenever the job is known to have its context.

        Closing this cancels the job. The engine reads in order, so its context is free then.
        """
        if not self.ready:
            raise EngineLost("the engine is restarting")
        job, child = start.job, self._child
        inbox = self._jobs[job] = asyncio.Queue()
        child.send(start)
        self._idle = False
        try:
            while True:
                news = await inbox.get()
                if isinstance(news, RequestError):
                    raise news
                allocated()
                yield news
                if news.finish:
                    self.has_served = True
                    return
        finally:
            del self._jobs[job]
            child.send(Cancel(job))

    async def serve(self) -> NoReturn:
        """Passes news to the jobs until the engine is lost."""
        self.on_cache_change(CacheChanged(cleared=True))  # routers may know an earlier engine's
        try:
            while True:
                news = await self._watch()
                if isinstance(news, Measured):
                    self._idle = news.idle and not self._jobs
                    self._measured(news.gpus, news.cache_bytes)
                elif isinstance(news, CacheChanged):
                    self.on_cache_change(news)
                elif isinstance(news, Refused):
                    raise EngineLost(f"the engine stopped: {news.error}")
                elif isinstance(news, Progress | Failed) and news.job in self._jobs:
                    inbox = self._jobs[news.job]
                    inbox.put_nowait(news.error if isinstance(news, Failed) else news)
        except EngineLost as lost:
            self.ready = False
            for inbox in self._jobs.values():
                inbox.put_nowait(EngineLost(lost.message))
            raise

    async def stop(self) -> None:
        self.ready = False
        await self._child.stop()

    async def _watch(self) -> FromEngine:
        """Waits for a message. It counts ticks, so that our own pauses never look like a hang."""
        silence, when_idle = 0.0, min(_IDLE_SILENCE_SECONDS, self._step_timeout)
        while silence < (when_idle if self._idle else self._step_timeout):
            if message := await self._tick():
                return message
            silence += _TICK_SECONDS
        raise EngineLost(f"the engine was silent for {silence:g} s (see --step-timeout)")

    async def _watch_loading(self) -> FromEngine:
        stalled, before = 0.0, None
        while stalled < self._load_timeout:
            if message := await self._tick():
                return message
            now = self._child.progress()
            stalled, before = (stalled + _TICK_SECONDS if now == before else 0), now
        raise StartupError(
            f"the engine made no progress for {stalled:g} s while loading; "
            "check the model's disk and the devices, or raise --load-timeout"
        )

    async def _tick(self) -> FromEngine | None:
        try:
            async with asyncio.timeout(_TICK_SECONDS):
                return await self._child.receive()
        except TimeoutError:
            return None
        finally:
            # A write moves the file's time first, so no token from changed weights gets past this.
            self._check_file()

    async def _expect(self, kind: type[Expected]) -> Expected:
        try:
            message = await self._watch_loading()
        except EngineLost as lost:
            advice = "check the free memory, or try -ngl 0 or --backend llama"
            if "no kernel image" in lost.message:  # CUDA has no other sign for it
                advice = (
                    "this build has no code for the card; rebuild llama-cpp-python with "
                    "the GPU's compute capability in CMAKE_CUDA_ARCHITECTURES"
                )
            raise StartupError(f"{lost} while loading; {advice}") from None
        if isinstance(message, kind):
            return message
        if isinstance(message, Refused) and isinstance(message.error, StartupError):
            raise message.error
        reason = message.error if isinstance(message, Refused) else message
        raise StartupError(
            f"cannot load the model: {reason}; try a lower -ngl, --context-pool-size or -c"
        )
