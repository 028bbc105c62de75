"""Time to a finished reply: each preset against llama-diffusion-cli (see scripts/build-peer).

Usage: .venv/bin/python -m benchmarks.peer [short] [long]
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from denoised.cli.bench.prompts import QUESTIONS, prompt
from denoised.fetch.starter import masked_starter_path
from denoised.host import cpus
from harness.server import Server

PEER = Path(sys.prefix) / "peer" / "llama-diffusion-cli"
# Tokens before the question, the output limit, and the presets to time.
CASES = {"short": (0, 96, ("exact", "balanced", "fast")), "long": (280, 256, ("balanced", "fast"))}


def peer_seconds(path, text, *, prompt_tokens, limit, steps):
    """Returns the peer's time by its own clock, which starts after loading."""
    length = prompt_tokens + limit  # the peer takes the length of its sequence from its batch size
    flags = [
        "-m", path, "-p", text, "-t", cpus.usable_cores(), "-ngl", 99,
        "-c", length, "-b", length, "-ub", length,
        "--diffusion-block-length", length, "--diffusion-steps", steps,
    ]  # fmt: skip
    command = [PEER, *map(str, flags)]
    log = subprocess.run(command, capture_output=True, errors="replace", check=True).stderr
    return float(re.search(r"total time: ([\d.]+)ms", log)[1]) / 1000


def ask(server, text, limit, preset):
    """Returns the reply's usage, with its seconds."""
    began = time.perf_counter()
    usage = server.chat(text, max_tokens=limit, preset=preset).raise_for_status().json()["usage"]
    return usage | {"seconds": time.perf_counter() - began}


def main(names):
    print("| Case | Path | Seconds | Tokens | Steps | Times sooner |\n|---|---|---|---|---|---|")
    for name in names:
        before, limit, presets = CASES[name]
        texts = [prompt(number, before) for number in range(len(QUESTIONS))]
        usages = {}
        with (
            tempfile.TemporaryDirectory() as folder,
            Server(Path(folder), "-m", "smol-masked") as server,
        ):
            for preset in presets:
                usages[preset] = [ask(server, text, limit, preset) for text in texts]
        # The peer's time depends on the length alone, so it gets the shortest prompt, once.
        lengths = [usage["prompt_tokens"] for usage in usages["balanced"]]
        length, shortest = min(zip(lengths, texts, strict=True))
        model = masked_starter_path()
        peer = peer_seconds(model, shortest, prompt_tokens=length, limit=limit, steps=limit)
        print(f"| {name}, {length} + {limit} | peer | {peer:.2f} | | {limit} | |")
        for preset, replies in usages.items():
            seconds = mean(usage["seconds"] for usage in replies)
            tokens = mean(usage["completion_tokens"] for usage in replies)
            steps = mean(usage["steps"] for usage in replies)
            cells = f"{seconds:.2f} | {tokens:.1f} | {steps:.1f} | {peer / seconds:.1f}"
            print(f"| | {preset} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
