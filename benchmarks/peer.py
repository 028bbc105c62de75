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


def peer_seconds(path, text, prompt_tokens, limit, steps):
    """By its own clock, which starts after loading. Its sequence is its batch."""
    length = prompt_tokens + limit
    flags = {
        "-m": path, "-p": text, "-t": cpus.usable_cores(), "-ngl": 99,
        "-c": length, "-b": length, "-ub": length,
        "--diffusion-block-length": length, "--diffusion-steps": steps,
    }  # fmt: skip
    command = [PEER, *(str(each) for pair in flags.items() for each in pair)]
    log = subprocess.run(command, capture_output=True, errors="replace", check=True).stderr
    return float(re.search(r"total time: ([\d.]+)ms", log)[1]) / 1000


def ask(server, text, limit, preset):
    began = time.perf_counter()
    usage = server.chat(text, max_tokens=limit, preset=preset).raise_for_status().json()["usage"]
    seconds = time.perf_counter() - began
    return seconds, usage["completion_tokens"], usage["steps"], usage["prompt_tokens"]


def main(names):
    print("| Case | Path | Seconds | Tokens | Steps | Times sooner |\n|---|---|---|---|---|---|")
    for name in names:
        before, limit, presets = CASES[name]
        texts = [prompt(number, before) for number in range(len(QUESTIONS))]
        with (
            tempfile.TemporaryDirectory() as folder,
            Server(Path(folder), "-m", "smol-masked") as server,
        ):
            found = {each: [ask(server, text, limit, each) for text in texts] for each in presets}
        # The peer's time depends on the length alone, so it gets the shortest prompt, once.
        length, shortest = min(zip((each[3] for each in found["balanced"]), texts, strict=True))
        peer = peer_seconds(masked_starter_path(), shortest, length, limit, limit)
        print(f"| {name}, {length} + {limit} | peer | {peer:.2f} | | {limit} | |")
        for preset, replies in found.items():
            seconds, tokens, steps, _ = map(mean, zip(*replies, strict=True))
            cells = f"{seconds:.2f} | {tokens:.1f} | {steps:.1f} | {peer / seconds:.1f}"
            print(f"| | {preset} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
