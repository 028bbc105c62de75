"""Serves a 16.8 GB file in DiffusionGemma's published layout, and takes a few steps.

Usage: .venv/bin/python -m scripts.gemma.rehearse FOLDER [flags for the server]
The file is written in FOLDER and deleted afterwards. Linux only.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from scripts.ggufs import gemma
from scripts.support.server import Server, peak_resident_mib

STEPS = 3


def rehearse(folder, path, flags):
    began = time.perf_counter()
    with Server(folder, "-m", path, *flags) as server:
        print(f"load: {time.perf_counter() - began:.0f} s", flush=True)
        sizes = server.memory()
        reply = server.http.post(
            "/v1/completions",
            json={"prompt": "Hello there", "max_tokens": 256, "canvas_steps": STEPS},
            timeout=None,
        )
        record = server.closing_record(reply.raise_for_status())
        print(f"a step of 256 rows: {record['timing_s']['denoising'] / record['steps']:.1f} s")
        weights, pool = sizes["model_memory_bytes"] >> 20, sizes["context_pool_memory_bytes"] >> 20
        print(f"reported beforehand: {weights} MiB of weights, {pool} MiB of pool and buffers")
        print(f"the engine's peak: {peak_resident_mib(server.engine):.0f} MiB")
        print(f"the HTTP process's peak: {peak_resident_mib(server.process):.0f} MiB")


def main(parent, *flags):
    needed = sum(gemma.byte_count(*spec) for spec in gemma.inventory().values())
    if shutil.disk_usage(parent).free < 1.1 * needed:
        sys.exit(f"{parent} needs {1.1 * needed / 1e9:.0f} GB free")
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder = Path(name).resolve()
        gemma.write(path := folder / "rehearsal.gguf")
        print(f"wrote {path.stat().st_size:,} bytes", flush=True)
        rehearse(folder, path, flags)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
