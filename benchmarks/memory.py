"""Holds reservations against the memory that requests really take. Linux and the CPU only.

Usage: .venv/bin/python -m benchmarks.memory [flags for the servers]
"""

import sys
import tempfile
from itertools import product
from pathlib import Path

from denoised.fetch.starter import masked_starter_path
from harness.ggufs import gemma
from harness.ggufs.gemma_layout import Sizes
from harness.server import Server, peak_resident_mib

# DiffusionGemma's attention and window, on a body that is small enough to fill on a CPU.
CANVAS = Sizes(
    vocabulary=32768, width=512, inner=512, sliding=(True, True, False),
    experts=16, expert_inner=128,
)  # fmt: skip
CONTEXTS = {"masked": (512, 2048, 8192), "canvas": (1024, 4096, 8192)}
WORDS = {"masked": " a", "canvas": "a"}  # one token each


def measure(folder, path, flags, *, kind, context, full):
    """With no pool, all that a request needs is allocated for it, and reserved for it."""
    with Server(folder, "-m", path, "--context-pool-size", 0, *flags) as server:
        limit = 256 if kind == "canvas" else 16
        engine = server.engine
        Path(f"/proc/{engine.pid}/clear_refs").write_text("5")  # resets the peak
        before = peak_resident_mib(engine)
        prompt_tokens = context - limit - 1 if full else 8
        reply = server.http.post(
            "/v1/completions",
            json={
                "prompt": WORDS[kind] * prompt_tokens,
                "max_tokens": limit,
                "n_ctx": context,
                "block_length": 16,
                "diffusion_steps": 2,
                "canvas_steps": 2,
            },
            timeout=None,
        )
        record = server.closing_record(reply.raise_for_status())
        reserved = record["allocation"]["request_est_mib"] + server.memory()["prompt_cache_mib"]
        return reserved, peak_resident_mib(engine) - before


def main(flags):
    print("| Model | Context | Prompt | Reserved, MiB | Taken, MiB | |\n|---|---|---|---|---|---|")
    failed = False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        gemma.write(folder / "canvas.gguf", CANVAS)
        paths = {"masked": masked_starter_path(), "canvas": folder / "canvas.gguf"}
        for kind, path in paths.items():
            for context, prompt in product(CONTEXTS[kind], ("short", "full")):
                reserved, taken = measure(
                    folder, path, flags, kind=kind, context=context, full=prompt == "full"
                )
                verdict = "ok"
                if not taken <= reserved <= max(1.15 * taken, taken + 32):
                    verdict = "off"
                    failed = True
                sizes = f"{reserved:.0f} | {taken:.0f}"
                print(f"| {kind} | {context} | {prompt} | {sizes} | {verdict} |", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
