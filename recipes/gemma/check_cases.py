"""Serves a scripted model and checks each of its exchanges, whole and streamed.

Usage: .venv/bin/python -m recipes.gemma.check_cases MODEL.gguf CASES.json
"""

import json
import sys
import tempfile
from pathlib import Path

from harness.cases import ask, received
from harness.server import Server


def problems(server, case, stream):
    choice, usage = ask(server.sdk, case["request"], stream=stream)
    if received(choice) != case["expect"]:
        yield f"received {received(choice)}"
    if usage.prompt_tokens != case.get("prompt_tokens", usage.prompt_tokens):
        yield f"the prompt took {usage.prompt_tokens} tokens"


def main(model, cases):
    passed = failed = 0
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), "-m", model) as server:
        for case in json.loads(cases.read_text("utf-8")):
            for stream in (False, True):
                found = list(problems(server, case, stream))
                print(case["name"], "streamed" if stream else "whole", "; ".join(found) or "ok")
                passed, failed = passed + (not found), failed + bool(found)
    print(f"{passed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*(Path(p).resolve() for p in sys.argv[1:])) if len(sys.argv) == 3 else __doc__)
