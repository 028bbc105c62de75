"""What the scripted model tells an agent to do. It runs in the engine, in the server's folder."""

import json
import os
import random
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from harness.agents.programs import AGENTS, Call

TASK = "Look around this project."
CALC = "def add(a, b):\n    return a - b\n"
LONG = "".join(
    f'def say_{n}(name):\n    return f"{n}: é <{{name}}> \\\\ \'"\n\n' for n in range(110)
)
FILLERS = 48  # files of about 2,000 tokens each
REPORT = "seen.json"

_THOUGHT = "The sign may be wrong."
_SUMMARY = "We were reading the fillers, zebra by zebra."
_WORDS = ["river", "stone", "light", "house", "green", "table", "north", "music", "paper", "cloud"]
_seen: Counter[str] = Counter()


def filler(index: int) -> str:
    rng = random.Random(index)
    return "".join(" ".join(rng.choices(_WORDS, k=24)) + "\n" for _ in range(60))


@cache
def _calls() -> Iterator[Call]:
    agent = AGENTS[os.environ["AGENT"]]
    project = Path("project").absolute()
    yield agent.read(f"{project}/calc.py")
    yield agent.write(f"{project}/long.py", LONG)
    yield (agent.view or agent.read)(f"{project}/shot.png")
    if agent.search:
        yield agent.search
    for index in range(FILLERS):
        yield agent.read(f"{project}/filler{index}.txt")


def reply(prompt: str) -> str:
    _seen["result"] |= "return a - b" in prompt
    _seen["thought"] |= _THOUGHT in prompt
    _seen["definition"] |= "This tool is available" in prompt
    _seen["picture"] |= "<|image>" in prompt
    text = _reply(prompt)
    Path(REPORT).write_text(json.dumps(_seen))
    return text


def _reply(prompt: str) -> str:
    after_last_result = prompt.rpartition("<tool_response|>")[2]
    has_tools = "<|tool>" in prompt
    is_summary = re.search("summar", after_last_result, re.IGNORECASE)
    if is_summary and _seen["result"] and not _seen["has_summarised"]:
        _seen["has_summarised"] = True  # the next prompt speaks of summaries too
        _seen["summaries"] += 1
        return f"<summary>{_SUMMARY}</summary><turn|>"
    if not has_tools:  # as for a title
        return "A look around<turn|>"
    _seen["has_summarised"] = False
    call = next(_calls(), None)
    if not call:
        _seen["finished"] = True
        return "All done.<turn|>"
    name, arguments = call
    written = ",".join(f'{key}:<|"|>{value}<|"|>' for key, value in arguments.items())
    is_thinking = prompt.endswith("<|channel>thought\n")
    opening = "" if is_thinking else "<|channel>thought\n"
    call_text = f"<|tool_call>call:{name}{{{written}}}<tool_call|><|tool_response>"
    return f"{opening}{_THOUGHT}<channel|>{call_text}"
