"""Restarts the engine when it dies, and gives up after several failures in a row."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog

from denoised.engine.client.engine import Engine
from denoised.engine.messages import Load, Planned
from denoised.errors import EngineLost, FileOverwritten, StartupError
from denoised.runtime.backend import Backend

log = structlog.get_logger()

# More than the three tries that the OpenAI SDK gives a request that kills the engine.
MOST_FAILURES = 5
_FIRST_PAUSE_SECONDS = 0.25
_PROVEN_SECONDS = 60.0  # an engine that has run this long did not fail at once


class Supervisor:
    def __init__(
        self,
        engine: Engine,
        plan: Callable[[], Backend],
        planned: Planned,
        load: Load,
        *,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        """`plan` must give the same placement again, as memory is accounted for that one."""
        self._engine = engine
        self._plan = plan
        self._planned = planned
        self._load = load
        self._clock = clock
        self._sleep = sleep
        self._failures = 0  # in a row
        self.restarts = 0

    async def run(self, available: Callable[[bool], None]) -> NoReturn:
        """Keeps an engine serving. Calls `available` when one is lost, and when one is back."""
        while True:
            began = self._clock()
            try:
                await self._engine.serve()
            except EngineLost as lost:
                available(False)
                if self._engine.has_served or self._clock() - began > _PROVEN_SECONDS:
                    self._failures = 0
                await self._recover(str(lost))
            self.restarts += 1
            available(True)
            log.info("the engine is running again")

    async def _recover(self, reason: str) -> None:
        while True:
            await self._engine.stop()
            self._failures += 1
            if self._failures >= MOST_FAILURES:
                raise StartupError(
                    f"giving up after {MOST_FAILURES} failures in a row of the engine process; "
                    f"the last was: {reason}; run denoised check with the same options"
                )
            pause = _FIRST_PAUSE_SECONDS * 2 ** (self._failures - 1)
            log.error(f"{reason}; starting the engine again in {pause:g} s")
            await self._sleep(pause)
            try:
                await self._start_again()
            except FileOverwritten:
                raise
            except StartupError as error:
                reason = str(error)
            else:
                return

    async def _start_again(self) -> None:
        self._engine.spawn(self._plan)
        planned = await self._engine.planned()
        if planned.footprint != self._planned.footprint:
            raise StartupError("the model's devices have changed")
        await self._engine.load(self._load)
