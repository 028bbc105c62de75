"""Time to a finished short reply on the starter: the default path against the reference.

Usage: .venv/bin/python -m scripts.bench_reply [flags for both servers]
"""

import sys
import tempfile
import time
from pathlib import Path

from tests.support.server import REFERENCE, Server

QUESTIONS = [
    "What is the capital of France?",
    "What do bees make?",
    "Name three colours.",
    "Why is the sky blue?",
    "Who wrote Hamlet?",
]
PATHS = {
    "default": ([], {}),
    "reference": (["--backend", "llama"], REFERENCE | {"early_stop": False}),
}


def measure(flags, fields):
    seconds = tokens = steps = 0
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), *flags) as server:
        for question in QUESTIONS:
            began = time.perf_counter()
            reply = server.chat(question, max_tokens=96, **fields).raise_for_status()
            seconds += time.perf_counter() - began
            tokens += reply.json()["usage"]["completion_tokens"]
            steps += server.closing_record(reply)["steps"]
    return [total / len(QUESTIONS) for total in (seconds, tokens, steps)]


def main():
    print("| Path | Seconds a reply | Tokens a reply | Steps a reply |\n|---|---|---|---|")
    times = {}
    for name, (flags, fields) in PATHS.items():
        times[name], tokens, steps = measure([*flags, *sys.argv[1:]], fields)
        print(f"| {name} | {times[name]:.2f} | {tokens:.1f} | {steps:.1f} |", flush=True)
    print(f"\nThe default path is {times['reference'] / times['default']:.1f} times sooner.")


if __name__ == "__main__":
    main()
