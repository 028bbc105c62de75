"""The HTTP process's side of the engine: starts it, gives it jobs, and routes its messages."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import NoReturn, TypeVar

from denoised.engine.client.child import Child
from denoised.engine.messages import (
    CacheChanged,
    Cancel,
    Evict,
    Failed,
    FromEngine,
    Load,
    Measured,
    Planned,
    Progress,
    Ready,
    Refused,
    Resume,
    Start,
    Truncate,
    Wanted,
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
        self._jobs: dict[int, asyncio.Queue[Progress | Wanted | RequestError]] = {}
        self._idle = True
        self.on_cache_change: Callable[[CacheChanged], None] = lambda _: None
        self.ready = False
        self.has_served = False  # this process has finished a job

    def spawn(self, plan: Callable[[], Backend]) -> None:
        try:
            self._child = Child(plan, self._longest)
        except OSError as error:
            raise StartupError(f"cannot start the engine: {system.reason(error)}") from None
        self._idle = True
        self.has_served = False

    async def planned(self) -> Planned:
        planned = await self._expect(Planned)
        self._measured(planned.gpus, 0)
        return planned

    async def load(self, load: Load) -> Ready:
        self._child.send(load)
        ready = await self._expect(Ready)
        self.ready = True
        return ready

    def send(self, message: Resume | Evict | Truncate) -> None:
        """Sends a message about a running job. The engine ignores one for a job that it lacks."""
        if self.ready:
            self._child.send(message)

    async def generate(self, start: Start) -> AsyncGenerator[Progress | Wanted, None]:
        """Runs a job, and yields its reports.

        Closing the generator cancels the job. The engine reads its messages in order, so the
        context is free for any job that starts after that.
        """
        if not self.ready:
            raise EngineLost("the engine is restarting")
        child = self._child  # a restart replaces it, and the new one must not get our Cancel
        inbox: asyncio.Queue[Progress | Wanted | RequestError] = asyncio.Queue()
        self._jobs[start.job] = inbox
        child.send(start)
        self._idle = False
        try:
            while True:
                message = await inbox.get()
                if isinstance(message, RequestError):
                    raise message
                yield message
                if isinstance(message, Progress) and message.finish:
                    self.has_served = True
                    return
        finally:
            del self._jobs[start.job]
            child.send(Cancel(start.job))

    async def serve(self) -> NoReturn:
        """Passes messages to the jobs until the engine is lost."""
        # Routers may still list the blocks of an earlier engine.
        self.on_cache_change(CacheChanged(cleared=True))
        try:
            while True:
                self._route(await self._watch())
        except EngineLost as lost:
            self.ready = False
            for inbox in self._jobs.values():
                inbox.put_nowait(EngineLost(lost.message))
            raise

    async def stop(self) -> None:
        self.ready = False
        await self._child.stop()

    def _route(self, message: FromEngine) -> None:
        if isinstance(message, Measured):
            self._idle = message.idle and not self._jobs
            self._measured(message.gpus, message.cache_bytes)
        elif isinstance(message, CacheChanged):
            self.on_cache_change(message)
        elif isinstance(message, Refused):
            raise EngineLost(f"the engine stopped: {message.error}")
        elif isinstance(message, Progress | Wanted) and message.job in self._jobs:
            self._jobs[message.job].put_nowait(message)
        elif isinstance(message, Failed) and message.job in self._jobs:
            self._jobs[message.job].put_nowait(message.error)

    async def _watch(self) -> FromEngine:
        """Waits for a message. Counts ticks, not time, so our own pauses never look like a hang."""
        silence = 0.0
        while silence < self._longest_silence():
            if message := await self._tick():
                return message
            silence += _TICK_SECONDS
        raise EngineLost(f"the engine was silent for {silence:g} s (see --step-timeout)")

    def _longest_silence(self) -> float:
        if self._idle:
            return min(_IDLE_SILENCE_SECONDS, self._step_timeout)
        return self._step_timeout

    async def _watch_loading(self) -> FromEngine:
        """Waits for a message for as long as the engine's loading makes progress."""
        stalled = 0.0
        last_progress = None
        while stalled < self._load_timeout:
            if message := await self._tick():
                return message
            progress = self._child.progress()
            if progress == last_progress:
                stalled += _TICK_SECONDS
            else:
                stalled = 0
            last_progress = progress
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
            # A write changes the file's time first, so no token from new weights gets past this.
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
