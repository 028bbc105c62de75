"""Whole replies at the published widths and types, and the peer's time for the same.

Usage: .venv/bin/python -m benchmarks.replies FOLDER [the server's flags]
The models are written to FOLDER, unless they are there. For the peer, run scripts/build-peer.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.peer import PEER, peer_seconds
from denoised.cli.tables import table
from harness.backends import some_tokens
from harness.ggufs import shares
from harness.ggufs.published import GEMMA
from harness.server import Server

PROMPT = 200
# Random weights settle nothing early, so the steps are set: two tokens in each, or 8 for a canvas.
_MASKED = {"max_tokens": 64, "diffusion_steps": 32, "confidence_threshold": 0}
FIELDS = {GEMMA: {"max_tokens": 256, "canvas_steps": 8}, "LLaDA-8B": _MASKED, "LLaDA-MoE": _MASKED}


def measure(path: Path, fields: dict[str, Any], flags: tuple[str, ...]) -> tuple[float, int]:
    """Returns the seconds of the fastest of three replies, and the steps of each."""
    prompt = some_tokens(PROMPT, 10_000).tolist()
    body = {"prompt": prompt, "seed": 1, "cache_prompt": False, **fields}
    with (
        tempfile.TemporaryDirectory() as name,
        Server(Path(name), "-m", path, "-np", 1, *flags) as server,
    ):
        replies = [server.http.post("/v1/completions", json=body, timeout=None) for _ in range(3)]
    usage = replies[0].raise_for_status().json()["usage"]
    assert usage["completion_tokens"] == fields["max_tokens"]
    return min(reply.elapsed.total_seconds() for reply in replies), usage["steps"]


def rows(models: Path, flags: tuple[str, ...]) -> Iterator[list[object]]:
    for name, fields in FIELDS.items():
        path = shares.model_file(name, models)
        seconds, steps = measure(path, fields, flags)
        peer = "none"
        if PEER.exists() and name != GEMMA:
            limit = fields["max_tokens"]
            theirs = peer_seconds(path, "a" * 150, prompt_tokens=PROMPT, limit=limit, steps=steps)
            peer = f"{theirs:.1f}"
        yield [name, steps, f"{seconds:.2f}", peer]


def main(folder: str, *flags: str) -> None:
    print(table(["Model", "Steps", "Reply, s", "Peer, s"], rows(Path(folder).resolve(), flags)))


if __name__ == "__main__":
    main(*sys.argv[1:])
