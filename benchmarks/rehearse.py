"""Serves a file with a published model's shapes and random weights, and takes a few steps.

Usage: .venv/bin/python -m benchmarks.rehearse MODEL FOLDER [flags for the server]
The file, of up to 17 GB, is written in FOLDER and deleted afterwards. Linux only.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness.ggufs import blocks, published
from harness.server import Server, peak_resident_mib

_BLOCK = {"a block of 32": {"max_tokens": 16, "block_steps": 8, "edit_threshold": 1}}
# For each model, what is timed, and the request that does it.
STEPS: dict[str, dict[str, dict[str, Any]]] = {
    published.GEMMA: {"a canvas of 256": {"max_tokens": 256, "canvas_steps": 3}},
    **dict.fromkeys(blocks.PUBLISHED, _BLOCK),
    "Nemotron-3B": {
        f"drafts of {count}": {"max_tokens": 8 + count, "draft_length": count} for count in (0, 7)
    },
}


def rehearse(model: str, folder: Path, flags: tuple[str, ...]) -> None:
    path = published.model_file(model, folder)
    os.sync()  # or writing it out would slow the steps
    began = time.perf_counter()
    print(f"wrote {path.stat().st_size:,} bytes", flush=True)
    with Server(folder, "-m", path, *flags) as server:
        print(f"load: {time.perf_counter() - began:.0f} s", flush=True)
        sizes = server.memory()
        prompt_tokens = 2 if model == published.GEMMA else 512
        prompt = list(range(1000, 1000 + prompt_tokens))
        for name, fields in STEPS[model].items():
            body = {"prompt": prompt, "cache_prompt": False} | fields
            reply = server.http.post("/v1/completions", json=body, timeout=None)
            record = server.closing_record(reply.raise_for_status())
            seconds = record["timing_s"]
            print(f"a prefill of {len(prompt)} tokens: {seconds['encoding']:.2f} s")
            print(f"a step, with {name}: {seconds['denoising'] / record['steps']:.3f} s")
        weights = sizes["model_memory_bytes"] >> 20
        pool = sizes["context_pool_memory_bytes"] >> 20
        print(f"reported beforehand: {weights} MiB of weights, {pool} MiB of pool and buffers")
        print(f"the engine's peak: {peak_resident_mib(server.engine):.0f} MiB")
        print(f"the HTTP process's peak: {peak_resident_mib(server.process):.0f} MiB")


def main(model: str = "", parent: str = "", *flags: str) -> None:
    if model not in STEPS or not parent:
        sys.exit(f"{__doc__}The models are {', '.join(STEPS)}.")
    with tempfile.TemporaryDirectory(dir=parent) as name:
        rehearse(model, Path(name).resolve(), flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
