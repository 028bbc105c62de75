"""How long work and short work share a server, and what it costs a context to grow.

Usage: .venv/bin/python -m benchmarks.agents [agents] [choices] [prefill] [growth]
"""

import json
import random
import string
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.long_replies import Json, LongReply
from denoised.cli.tables import table
from harness.ggufs import shares
from harness.ggufs.blocks import write_nemotron
from harness.server import COMMAND, Server, peak_resident_mib, wait_until

AGENTS = 8
TURNS = 3
AGENT_PROMPT = 12_000
TOOL_RESULT = 500  # the tokens that each turn adds
LONG_PREFILL = 30_000
_CHAT = "/v1/chat/completions"
_TINY_WIDTH = 64
_AGENT_WIDTH = 512  # so that a head has the published size, and the KV cache counts


@dataclass(frozen=True, kw_only=True)
class Wait:
    first_token: float
    total: float


def _nemotron(folder: Path, width: int) -> Path:
    keys = {"mistral3.context_length": 262_144}
    return write_nemotron(folder / f"{width}.gguf", width=width, keys=keys)


def _serve(folder: Path, model: Path, *flags: object) -> Server:
    return Server(folder, "-m", model, *flags, command=COMMAND)


def _said(tokens: int, rng: random.Random) -> Json:
    return {"role": "user", "content": "".join(rng.choices(string.digits, k=tokens))}


def _short_chat(server: Server) -> Wait:
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 32, "stream": True}
    began = time.monotonic()
    arrivals = []
    with server.http.stream("POST", _CHAT, json=body, timeout=None) as response:
        for line in response.raise_for_status().iter_lines():
            is_chunk = line.startswith("data: {")
            if is_chunk and json.loads(line[6:])["choices"][0]["delta"].get("content"):
                arrivals.append(time.monotonic() - began)
    return Wait(first_token=arrivals[0], total=time.monotonic() - began)


def _chats_while(server: Server, goes_on: Callable[[], bool]) -> list[Wait]:
    waits = [_short_chat(server)]
    while True:
        time.sleep(0.5)
        if not goes_on():
            return waits
        waits.append(_short_chat(server))


def _chats_alone(server: Server) -> list[Wait]:
    _short_chat(server)  # to warm up
    return [_short_chat(server) for _ in range(9)]


def _wait_table(waits_by_name: dict[str, list[Wait]]) -> str:
    rows = []
    for name, waits in waits_by_name.items():
        columns = [wait.first_token for wait in waits], [wait.total for wait in waits]
        cells = [f"{median(column):.2f} / {max(column):.2f}" for column in columns]
        rows.append([name, len(waits), *cells])
    return table(["The chat", "Chats", "First token, s: median / worst", "Reply, s"], rows)


def _agent(server: Server, number: int) -> list[Json]:
    """Returns the usage of each turn. Random weights never end a reply, so a pattern does."""
    rng = random.Random(number)
    messages = [_said(AGENT_PROMPT, rng)]
    usages = []
    for _ in range(TURNS):
        body = {"messages": messages, "max_tokens": 128_000, "regex": "[a-d]{40}"}
        reply = server.http.post(_CHAT, json=body, timeout=None).raise_for_status().json()
        usages.append(reply["usage"])
        messages += [reply["choices"][0]["message"], _said(TOOL_RESULT, rng)]
    return usages


def agents(folder: Path) -> Iterator[str]:
    model = _nemotron(folder, _AGENT_WIDTH)
    with _serve(folder, model) as server, ThreadPoolExecutor(AGENTS) as clients:
        alone = _chats_alone(server)
        idle_mib = peak_resident_mib(server.engine)
        began = time.monotonic()
        running = [clients.submit(_agent, server, number) for number in range(AGENTS)]
        wait_until(lambda: server.memory()["active_requests"])
        beside = _chats_while(server, lambda: not all(agent.done() for agent in running))
        seconds = time.monotonic() - began
        taken_mib = peak_resident_mib(server.engine) - idle_mib
        memory = server.memory()
    later = [usage for agent in running for usage in agent.result()[1:]]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in later)
    prompted = sum(usage["prompt_tokens"] for usage in later)
    yield _wait_table({"Alone": alone, f"Beside {AGENTS} agents": beside})
    yield f"The agents took {seconds:.0f} s. {cached / prompted:.1%} of later prompts was cached."
    yield (
        f"Requests reserved at most {memory['peak_request_memory_mib']:.0f} MiB, and the prompt "
        f"cache holds {memory['prompt_cache_mib']:.0f}. The engine's peak rose {taken_mib:.0f} MiB."
    )


def choices(folder: Path) -> Iterator[str]:
    body = {"prompt": "Hi", "n": 128, "max_tokens": 8200, "stream": True}
    with _serve(folder, _nemotron(folder, _TINY_WIDTH)) as server, ThreadPoolExecutor(1) as client:
        alone = _chats_alone(server)
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            chunks = response.raise_for_status().iter_raw()
            time.sleep(3)  # all choices have started by then
            until = time.monotonic() + 10
            chats = client.submit(_chats_while, server, lambda: time.monotonic() < until)
            while not chats.done():
                next(chunks)
    yield _wait_table({"Alone": alone, "Beside 128 choices": chats.result()})


def prefill(folder: Path) -> Iterator[str]:
    long_prompt = LongReply(prompt_tokens=LONG_PREFILL, reply_tokens=1)
    with _serve(folder, _nemotron(folder, _TINY_WIDTH)) as server, ThreadPoolExecutor(1) as client:
        alone = _chats_alone(server)
        undisturbed = long_prompt.send(server, seed=0)["timing_s"]["total"]
        sent = client.submit(long_prompt.send, server, seed=1)
        wait_until(lambda: server.memory()["active_requests"])
        beside = _chats_while(server, lambda: not sent.done())
        disturbed = sent.result()["timing_s"]["total"]
    yield _wait_table({"Alone": alone, f"Beside a prefill of {LONG_PREFILL:,}": beside})
    yield f"The prefill took {undisturbed:.1f} s alone, and {disturbed:.1f} s beside the chats."


def growth(folder: Path) -> Iterator[str]:
    """With no warm context to use up first, a reply grows as often as it can."""
    rows = []
    for name, model, tokens in (
        ("Tiny", _nemotron(folder, _TINY_WIDTH), 12_000),
        ("Nemotron 3B's widths", shares.model_file("Nemotron-3B", folder), 4_500),
    ):
        with _serve(folder, model, "--context-pool-size", 0) as server:
            record = LongReply(prompt_tokens=100, reply_tokens=tokens).send(server)
        total = record["timing_s"]["total"]
        growing = record["timing_s"]["context"]
        times = f"{total:.1f}", f"{growing:.3f}", f"{growing / total:.2%}"
        rows.append([name, tokens, record.get("context_growths", 0), *times])
    yield table(["Model", "Tokens", "Growths", "Reply, s", "Contexts, s", "Share"], rows)


def main(names: list[str]) -> None:
    parts = {part.__name__: part for part in (agents, choices, prefill, growth)}
    if not parts.keys() >= set(names):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        for name in names or parts:
            for text in parts[name](Path(folder)):
                print(text, end="\n\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
