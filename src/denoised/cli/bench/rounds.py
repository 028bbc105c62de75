"""Runs one round of the benchmark: concurrent clients work through a list of prompts."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mean, median

from denoised.cli.client.replies import Client, Messages, TimedReply
from denoised.host.footprint import MIB

Gauge = Callable[[], Awaitable[int | None]]

_SAMPLE_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class Round:
    """A round's results. A figure that the server does not report is None."""

    clients: int
    requests: int
    first_text_s: float | None  # medians
    reply_s: float
    tokens_per_s: float | None  # of all clients together
    prompt_tokens: float | None  # means
    reply_tokens: float | None
    steps: float | None
    peak_memory_mib: float | None


async def run_round(
    client: Client,
    clients: int,
    prompts: Sequence[Messages],
    memory: Gauge,
    done: Callable[[], object],
) -> Round:
    waiting = iter(prompts)
    replies: list[TimedReply] = []
    readings = [await memory()]

    async def work() -> None:
        for prompt in waiting:
            replies.append(await client.ask(prompt))
            done()

    async def watch() -> None:
        if readings[0] is None:  # the server does not report its memory
            return
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            readings.append(await memory())

    watching = asyncio.create_task(watch())
    began = time.perf_counter()
    workers = [asyncio.create_task(work()) for _ in range(clients)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in (watching, *workers):
            task.cancel()
    seconds = time.perf_counter() - began
    tokens = _over(mean, [await client.count_tokens(reply) for reply in replies])
    usages = [reply.usage or {} for reply in replies]
    peak = _over(max, readings)
    return Round(
        clients=clients,
        requests=len(replies),
        first_text_s=_over(median, (reply.first_text_seconds for reply in replies)),
        reply_s=median(reply.seconds for reply in replies),
        tokens_per_s=None if tokens is None else tokens * len(replies) / seconds,
        prompt_tokens=_over(mean, (usage.get("prompt_tokens") for usage in usages)),
        reply_tokens=tokens,
        steps=_over(mean, (usage.get("steps") for usage in usages)),
        peak_memory_mib=None if peak is None else peak / MIB,
    )


def _over(join: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    """Applies `join`, such as `mean`, to the values that are known."""
    known = [value for value in values if value is not None]
    return join(known) if known else None
