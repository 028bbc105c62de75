"""Notices that a client has left, once its body has been read."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from fastapi import Request

from denoised.errors import ClientLeft

Result = TypeVar("Result")


async def while_connected(http: Request, work: Awaitable[Result]) -> Result:
    """Awaits the work, and cancels it if the client leaves."""

    async def watch(deadline: asyncio.Timeout) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)  # a deadline in the past cancels the work

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch(deadline))
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ClientLeft("the client left") from None
