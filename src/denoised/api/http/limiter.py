"""Reads request bodies, and limits their memory before admission, both each and in total."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from denoised.api.http.bodies import Body, parse_body
from denoised.errors import BodyTooLarge, ClientLeft, IntakeFull
from denoised.footprint import MIB
from denoised.settings import Settings

Result = TypeVar("Result")

# This much of each body is not counted, so that large bodies cannot shut out ordinary ones.
_SMALL = 64 << 10


class BodyLimiter:
    def __init__(self, settings: Settings, workers: Executor) -> None:
        self.settings = settings
        self.workers = workers
        self.held = 0


class BodyReader:
    """Reads one body, which counts against the limit from its first byte until `release`."""

    def __init__(self, limiter: BodyLimiter) -> None:
        self._limiter = limiter
        self._held = 0

    async def read(self, http: Request, shape: type[Body]) -> Body:
        declared = http.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        raw = bytearray()
        try:
            async for chunk in http.stream():
                raw += chunk
                self._check_size(len(raw))
                self._hold(max(len(raw) - _SMALL, 0))
        except ClientDisconnect:
            raise ClientLeft("the client left before it had sent its request") from None
        return await self.work(lambda: parse_body(bytes(raw), shape, self._limiter.settings))

    async def work(self, job: Callable[[], Result]) -> Result:
        """Runs a job, in a worker thread if the body is large."""
        if not self._held:
            return job()
        return await asyncio.get_running_loop().run_in_executor(self._limiter.workers, job)

    def release(self) -> None:
        self._hold(0)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limiter.settings.max_body_mb * MIB):
            raise BodyTooLarge(
                f"the body is above this server's limit of {limit} bytes (--max-body-mb)",
                numbers={"amount": size, "limit": limit},
            )

    def _hold(self, size: int) -> None:
        limiter, settings = self._limiter, self._limiter.settings
        total = limiter.held + size - self._held
        limit = max(settings.max_intake_mb, settings.max_body_mb) * MIB
        if total > limit:
            raise IntakeFull(
                "the server holds too many large requests (--max-intake-mb); try again soon",
                numbers={"amount": total, "limit": limit},
                retry_after=2,
            )
        limiter.held, self._held = total, size
