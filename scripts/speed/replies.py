"""Whole replies at the published widths and types, against an earlier commit and against the peer.

Usage: .venv/bin/python -m scripts.speed.replies FOLDER COMMIT [flags for today's server]
The models are written to FOLDER, unless they are there. For the peer, run scripts/build-peer.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from denoised.tables import table
from scripts.ggufs import shares
from scripts.ggufs.published import GEMMA
from scripts.speed.peer import PEER, peer_seconds
from scripts.support.backends import some_tokens
from scripts.support.server import Server

PROMPT = 200
# Random weights settle nothing early, so the steps are set: two tokens in each, or 8 for a canvas.
_MASKED = {"max_tokens": 64, "diffusion_steps": 32, "confidence_threshold": 0}
FIELDS = {GEMMA: {"max_tokens": 256, "canvas_steps": 8}, "LLaDA-8B": _MASKED, "LLaDA-MoE": _MASKED}


def measure(path: Path, fields: dict[str, Any], *flags: str, **options: Any) -> tuple[float, ...]:
    """Returns the seconds of the start, and of the fastest of three replies, and their steps."""
    prompt, began = some_tokens(PROMPT, 10_000).tolist(), time.perf_counter()
    body = {"prompt": prompt, "seed": 1, "cache_prompt": False, **fields}
    with (
        tempfile.TemporaryDirectory() as name,
        Server(Path(name), "-m", path, "-np", 1, *flags, **options) as server,
    ):
        start = time.perf_counter() - began
        replies = [server.http.post("/v1/completions", json=body, timeout=None) for _ in range(3)]
    usage = replies[0].raise_for_status().json()["usage"]
    assert usage["completion_tokens"] == fields["max_tokens"]
    return start, min(each.elapsed.total_seconds() for each in replies), usage["steps"]


def rows(models: Path, earlier: Path, flags: tuple[str, ...]) -> Iterator[list[object]]:
    for name, fields in FIELDS.items():
        path = shares.model_file(name, models)
        old_start, old, old_steps = measure(path, fields, env={"PYTHONPATH": str(earlier / "src")})
        start, new, steps = measure(path, fields, *flags)
        peer = "none"
        if PEER.exists() and name != GEMMA:
            peer = f"{peer_seconds(path, 'a' * 150, PROMPT, fields['max_tokens'], steps):.1f}"
        times = f"{new:.2f} / {old:.2f}", f"{old / new:.2f}", f"{start:.1f} / {old_start:.1f}"
        yield [name, f"{steps} / {old_steps}", *times, peer]


def main(folder: str, commit: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as earlier:
        source = subprocess.run(["git", "archive", commit, "src"], capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", earlier], input=source.stdout, check=True)
        columns = "Steps", "Reply, s: now / then", "Times sooner", "Start, s", "Peer, s"
        print(table(["Model", *columns], rows(Path(folder).resolve(), Path(earlier), flags)))


if __name__ == "__main__":
    main(*sys.argv[1:])
