"""Reads request bodies, and limits their memory, both each and in total."""

import gc
import io
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from denoised.api.http.bodies import Body, JsonBudget, parse_body
from denoised.api.http.departure import while_connected
from denoised.api.http.identity import caller_of
from denoised.api.http.state import state_of
from denoised.api.images import ImageCollector
from denoised.errors import BodyTooLarge, ClientLeft, IntakeFull
from denoised.host.footprint import MIB
from denoised.serving.workers import Workers
from denoised.settings import Settings

Result = TypeVar("Result")

# A body of this size is not counted, so that large bodies cannot shut out ordinary ones.
_SMALL = 64 << 10
# Bodies that take more than this are worked on one at a time, as the work makes copies.
_LARGE = 16 * MIB
_NEVER = 1 << 30  # a threshold that the garbage collector does not reach


class BodyLimiter:
    def __init__(self, settings: Settings, workers: Workers) -> None:
        self.settings = settings
        self.workers = workers
        self._limit = max(settings.max_intake_mb, settings.max_body_mb) * MIB
        self._held = 0
        self._uncollected = 0
        self._gc_thresholds = gc.get_threshold()

    def change(self, old: int, new: int) -> None:
        """Changes the bytes that one body holds, or refuses the body if they do not fit."""
        # No body counts for the whole limit, so any is accepted alone, or beside a few small ones.
        most = self._limit * 3 // 4
        total = self._held + min(new, most) - min(old, most)
        if total > self._limit:
            raise IntakeFull(
                "the server holds too many large requests (--max-intake-mb); try again soon",
                numbers={"amount": total, "limit": self._limit},
                retry_after=2,
            )
        self._held = total
        # A full collection would go through a large body's objects with the GIL held, and stall
        # the event loop. So it waits for `release`.
        young, middle, full = self._gc_thresholds
        gc.set_threshold(young, middle, _NEVER if total > _LARGE else full)

    def release(self, size: int) -> None:
        self.change(size, 0)
        self._uncollected += size
        if self._uncollected > _LARGE:  # an error's traceback keeps its body in a cycle
            self._uncollected = 0
            gc.collect()


class BodyReader:
    """Reads one body, which counts against the limit from its first byte until the reply's last."""

    def __init__(self, limiter: BodyLimiter, http: Request) -> None:
        self._has_images = False
        self._limiter = limiter
        self._http = http
        self._budget = JsonBudget(limiter.settings)
        self._held = 0
        state_of(http.scope).until_sent.callback(lambda: limiter.release(self._held))

    @property
    def large(self) -> bool:
        """Decoding images takes much memory too, so that is also done one request at a time."""
        return self._held > _LARGE or self._has_images

    async def read(self, body_type: type[Body], sees_images: Callable[[], bool]) -> Body:
        """`sees_images` is asked once the body has arrived, as the model may load meanwhile."""
        raw = await self._receive()
        await self.work(partial(self._budget.take, raw))
        collector = None
        if sees_images():
            key = caller_of(self._http.scope).key
            collector = ImageCollector(self._limiter.settings, key.digest if key else "")
        body = await self.work(partial(parse_body, raw, body_type, self._budget, collector))
        self._has_images = bool(collector and collector.images)
        return body

    async def work(self, job: Callable[[], Result]) -> Result:
        """Runs a job that reads JSON, in a thread unless the body is small, and counts the JSON."""
        if not self._held:
            return job()
        result = await self.in_thread(job, "body")
        self._hold(max(self._held, self._budget.memory))
        return result

    async def in_thread(self, job: Callable[[], Result], param: str) -> Result:
        work = self._limiter.workers.run(job, param, large=self.large)
        return await while_connected(self._http, work)

    def keep(self, size: int) -> None:
        """Counts what was made from the body, where that is the larger of the two."""
        self._hold(max(self._held, size - _SMALL))

    async def _receive(self) -> bytes:
        declared = self._http.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        with io.BytesIO() as raw:  # it gives up its bytes without a copy
            try:
                async for chunk in self._http.stream():
                    raw.write(chunk)
                    self._check_size(raw.tell())
                    self.keep(raw.tell())
            except ClientDisconnect:
                raise ClientLeft("the client left before it had sent its request") from None
            return raw.getvalue()

    def _check_size(self, size: int) -> None:
        limit = self._limiter.settings.max_body_mb * MIB
        if size > limit:
            raise BodyTooLarge(
                f"the body is above this server's limit of {limit} bytes (--max-body-mb)",
                numbers={"amount": size, "limit": limit},
            )

    def _hold(self, size: int) -> None:
        self._limiter.change(self._held, size)
        self._held = size
