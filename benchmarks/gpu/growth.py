"""The dry run's part on contexts that grow. It follows a real server in the stand-in's trace."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.long_replies import LongReply
from denoised.cli.tables import table
from denoised.host.footprint import MIB
from harness.ggufs.published import GEMMA
from harness.server import Server

_DRIVER_MIB = 530  # what the stand-in's H100 has in use before anything is allocated
_WHOLE_CARD_MIB = 24576  # on a far larger card, a step would take a larger compute buffer
_MARGIN_MIB = 80
_CROWD = 3
# A reply starts in the warm context, and soon outgrows it.
_FLAGS = "--context-pool-size", 1, "--context-pool-n-ctx", 1024, "--ctx-headroom-tokens", 256
REPLIES = {
    GEMMA: LongReply(prompt_tokens=500, reply_tokens=4096, fields={"canvas_steps": 16}),
    "Nemotron-3B": LongReply(prompt_tokens=500, reply_tokens=4096),
    "LLaDA2.2-mini": LongReply(prompt_tokens=500, reply_tokens=4096, fields={"block_steps": 8}),
    "LLaDA-8B": LongReply(prompt_tokens=500, reply_tokens=3584, fields={"diffusion_steps": 1120}),
}


@dataclass(frozen=True, kw_only=True)
class Run:
    requests: int
    growths: int
    pauses: int
    reserved_mib: float  # at the peak, with the weights and the pool
    taken_mib: float
    replayed: float  # the share of all graphs, those of prefills included


def _run(path: Path, folder: Path, reply: LongReply, *, requests: int, card_mib: int) -> Run:
    trace = folder / "trace.txt"
    trace.unlink(missing_ok=True)
    env = {"STANDIN_GPUS": f"h100:{card_mib}", "STANDIN_TRACE": str(trace)}
    # Left to itself, the server would make room on a small card by moving weights to the host.
    flags = "-m", path, "-ngl", "all", "--memory-safety-margin-mb", _MARGIN_MIB, *_FLAGS
    with Server(folder, *flags, env=env) as server:
        start_up = len(trace.read_text().splitlines())
        reply.send_at_once(server, requests)
        server.assert_all_released()
        memory = server.memory()
    events = trace.read_text().splitlines()[start_up:]
    # The server outlives a refused allocation, and would only count it as a pause.
    if faults := {"refused", "illegal"}.intersection(events):
        raise RuntimeError(f"{path.name}: a call to CUDA was {faults.pop()}")
    used = max(int(event.split()[1]) for event in events if event.startswith("used"))
    replayed = events.count("replayed")
    (card,) = (device for device in memory["devices"] if device["name"] == "CUDA0")
    reserved = card["model_bytes"] + card["pool_bytes"] + memory["peak_request_memory_bytes"]
    return Run(
        requests=requests,
        growths=memory["context_growths"],
        pauses=memory["pauses"],
        reserved_mib=reserved / MIB,
        taken_mib=used / MIB - _DRIVER_MIB,
        replayed=replayed / (replayed + events.count("not_replayed")),
    )


def _rows(model: str, path: Path, folder: Path) -> Iterator[list[object]]:
    """One reply grows alone. Three then share a card that is just large enough for that one."""
    reply = REPLIES[model]
    alone = _run(path, folder, reply, requests=1, card_mib=_WHOLE_CARD_MIB)
    card_mib = math.ceil(alone.reserved_mib) + _DRIVER_MIB + _MARGIN_MIB
    crowded = _run(path, folder, reply, requests=_CROWD, card_mib=card_mib)
    if alone.growths < 3 or alone.pauses or not crowded.pauses:
        raise RuntimeError(f"{model} did not grow and pause as planned: {alone}, {crowded}")
    if alone.replayed <= 0.5:
        raise RuntimeError(f"{model} replayed too few graphs: {alone}")
    for run in alone, crowded:
        if run.taken_mib > run.reserved_mib:
            raise RuntimeError(f"{model} took more than it reserved: {run}")
        sizes = round(run.reserved_mib), round(run.taken_mib)
        yield [model, run.requests, run.growths, run.pauses, *sizes, f"{run.replayed:.0%}"]


def growth(file: Callable[[str], Path], folder: Path) -> Iterator[str]:
    rows = (row for model in REPLIES for row in _rows(model, file(model), folder))
    counted = "Growths", "Pauses", "Reserved MiB", "Taken MiB", "Graphs replayed"
    yield "While replies grow:"
    yield table(["Model", "Requests", *counted], rows)
