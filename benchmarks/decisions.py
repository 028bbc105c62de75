"""Eight questions as one decision, against eight chat calls that must each answer with a choice.

Usage: .venv/bin/python -m benchmarks.decisions FOLDER [MODEL]
The model, by default DiffusionGemma, has random weights and a share of the published layers. It has
a token for each character, so the texts here have as many characters as real ones have tokens.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from denoised.chat.decisions import Question
from denoised.cli.bench.prompts import prompt
from denoised.cli.tables import table
from harness.ggufs import published, shares
from harness.server import Server

STATE_TOKENS = 400
OPTIONS = ["x", "y", "z"]
QUESTIONS = [f"Q{number}?" for number in range(8)]


def decision(server: Server, state: str, *, joint: bool) -> int:
    asked = {"type": "choice", "criteria": dict.fromkeys(OPTIONS)}
    questions = {text: asked | {"instructions": text} for text in QUESTIONS}
    body = {"state": state, "questions": questions, "joint": joint}
    reply = server.http.post("/v1/systemone", json=body).raise_for_status().json()
    return int(reply["usage"]["steps"])


def chats(server: Server, state: str, **fields: object) -> int:
    """Asks each question in a chat call, with the decision's wording and the prompt cache.

    Random weights never settle, so each gets one step: the fewest that real weights could take.
    """
    labels = ["A", "B", "C"]
    steps = 0
    for text in QUESTIONS:
        asked = Question("choice", text, dict.fromkeys(OPTIONS, "")).text(labels, always_lists=True)
        reply = server.chat(
            f"{state}\n\nQuestion: {asked}", choice=labels, canvas_steps=1, **fields
        )
        steps += reply.raise_for_status().json()["usage"]["steps"]
    return steps


def main(folder: str, name: str = published.GEMMA) -> None:
    ways: dict[str, Callable[[Server, str], int]] = {
        "Eight chat calls": chats,
        "The same, with max_tokens 8": partial(chats, max_tokens=8),
        "A decision": partial(decision, joint=False),
        "A joint decision": partial(decision, joint=True),
    }
    path = shares.model_file(name, Path(folder))
    results = []
    with tempfile.TemporaryDirectory() as logs, Server(Path(logs), "-m", path, "-np", 1) as server:
        server.chat(choice=["a", "b"], canvas_steps=1).raise_for_status()
        for number, (way, ask) in enumerate(ways.items()):
            # The number makes a new state, which is in no cache.
            state = f"{number} {prompt(0, STATE_TOKENS)}"[:STATE_TOKENS]
            began = time.perf_counter()
            steps = ask(server, state)
            results.append((way, steps, time.perf_counter() - began))
    _, _, baseline = results[0]
    rows = [(way, steps, seconds, baseline / seconds) for way, steps, seconds in results]
    print(table(["", "Steps", "Seconds", "Times sooner"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
