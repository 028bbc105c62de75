"""Restarts the engine when it dies, and gives up after several failures in a row."""

import asyncio
import time
from collections.abc import Callable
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
_PROVEN_SECONDS = 60.0


class Supervisor:
    def __init__(
        self, engine: Engine, plan: Callable[[], Backend], planned: Planned, load: Load
    ) -> None:
        """`plan` must give the same placement again, as memory is accounted for that one."""
        self._engine = engine
        self._plan = plan
        self._planned = planned
        self._load = load
        self._failures = 0
        self.restarts = 0

    async def run(self, available: Callable[[bool], None]) -> NoReturn:
        while True:
            began = time.monotonic()
            try:
                await self._engine.serve()
            except EngineLost as lost:
                available(False)
                if self._engine.has_served or time.monotonic() - began > _PROVEN_SECONDS:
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
            await asyncio.sleep(pause)
            try:
                self._engine.spawn(self._plan)
                if (await self._engine.planned()).footprint != self._planned.footprint:
                    raise StartupError("the model's devices have changed")
                await self._engine.load(self._load)
            except FileOverwritten:
                raise
            except StartupError as error:
                reason = str(error)
            else:
                return
