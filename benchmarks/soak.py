"""Every feature, with departures, bad input and engine kills, on the toy canvas model.

Usage: .venv/bin/python -m benchmarks.soak [minutes, 20 if left out]
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from harness.cases import CASES, DATA
from harness.server import CLOSING, Server, events_of

CLIENTS, ROUNDS = 8, 10  # each round but the last ends with a kill
PATIENCE = 60  # a client that waits this long counts as waiting for ever
TEXT_CASES = [case for case in CASES.values() if "content" in case["expect"]]
EXPECTED = {"right", "answered", "left", "400", "429", "engine_lost", "deadline_exceeded"}
FLAT_MIB, FLAT_DESCRIPTORS = 20, 2 * CLIENTS
CHAT = "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
# With these, a case must still get its own answer.
HARMLESS = [
    {},
    {"n": 3},
    {"n_ctx": 9000},
    {"logprobs": True, "top_logprobs": 20},
    {"cache_prompt": False, "preset": "exact"},
    {"stop": ["never"], "logit_bias": {"5": -1}},
    {"request_timeout": 0.1},
    {"user": "😀" + "a" * 1_000_000},
]
# With these, any answer will do.
OTHERS = [
    (CHAT, {"response_format": {"type": "json_object"}}),
    (CHAT, {"choice": ["yes", "no"]}),
    (CHAT, {"tools": [TOOL], "tool_choice": "required"}),
    (CHAT, {"diffusing": True, "stream": True, "reasoning_effort": "low"}),
    ("/v1/responses", {"input": "Hi", "top_logprobs": 2, "max_output_tokens": 24}),
    ("/v1/completions", {"prompt": "1, 2,", "suffix": " 5, 6"}),
    ("/completion", {"prompt": "Hi", "echo": True}),
]


def one_request(server, rng):
    case, kind, any_answer = rng.choice(TEXT_CASES), rng.random(), rng.random() < 0.3
    path, fields = rng.choice(OTHERS) if any_answer else (CHAT, rng.choice(HARMLESS))
    asked = {"messages": case["request"]["messages"]} if any_answer else case["request"]
    body = asked | {"stream": rng.random() < 0.5} | fields
    body |= {"max_tokens": 24, "canvas_steps": 4} if any_answer else {}
    data, leaves = json.dumps(body), kind < 0.15
    if kind > 0.85:
        data = rng.choice([data[: rng.randrange(len(data))], json.dumps(body | {"top_p": 7})])
    timeout = httpx.Timeout(PATIENCE, read=rng.uniform(0.005, 0.2) if leaves else PATIENCE)
    try:
        response = server.http.post(path, content=data, timeout=timeout)
    except httpx.ReadTimeout:
        return "left" if leaves else "waited for ever"
    if response.status_code == 429 or (response.status_code == 400 and kind > 0.85):
        return str(response.status_code)
    streamed = "event-stream" in response.headers["content-type"]
    replies = [e for e in events_of(response) if e != "[DONE]"] if streamed else [response.json()]
    if replies[-1].get("error"):
        return replies[-1]["error"]["code"]
    if any_answer:
        return "answered"
    first = [choice for reply in replies for choice in reply["choices"] if choice["index"] == 0]
    text = "".join(each["delta" if streamed else "message"].get("content", "") for each in first)
    return "right" if text == case["expect"]["content"] else "wrong"


def client(server, seed, until):
    rng, outcomes, longest = random.Random(seed), Counter(), 0.0
    while (began := time.monotonic()) < until:
        outcomes[outcome := one_request(server, rng)] += 1
        longest = max(longest, time.monotonic() - began)
        time.sleep(0.5 if outcome == "429" else 0)
    return outcomes, longest


def watch(server, seconds):
    """For each round: the MiB and the descriptors of the HTTP process, then of the engine."""
    for index in range(ROUNDS):
        time.sleep(seconds / ROUNDS - 0.2)
        both = psutil.Process(server.process.pid), server.engine
        yield [n for each in both for n in (each.memory_info().rss >> 20, each.num_fds())]
        if index < ROUNDS - 1:
            both[1].kill()


def main(minutes=20):
    seconds, flags = 60 * float(minutes), ["--max-queue-requests", 4, "-np", 3, "-t", 1]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), "-m", DATA / "toy-canvas.gguf", *flags) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        server.memory()
        clients = [
            pool.submit(client, server, seed, time.monotonic() + seconds) for seed in range(CLIENTS)
        ]
        rounds = list(watch(server, seconds))
        outcomes = sum((each.result()[0] for each in clients), Counter())
        server.assert_all_released()
        server.stop()
        closed = sorted(r["request_id"] for r in server.records() if r["event"] in CLOSING)
        clean = "Traceback" not in server.log and server.process.returncode == 0
    print(f"{outcomes.total()} requests: {dict(outcomes)}")
    print(
        f"{len(closed)} closing records; longest wait {max(e.result()[1] for e in clients):.1f} s"
    )
    names = "HTTP MiB", "HTTP descriptors", "engine MiB", "engine descriptors"
    columns = list(zip(*rounds, strict=True))
    for name, column in zip(names, columns, strict=True):
        print(f"{name}, by round: {', '.join(map(str, column))}")
    checks = {
        "only expected outcomes": outcomes.keys() <= EXPECTED,
        "one closing record each": closed == list(range(1, outcomes.total() + 1)),
        "flat memory": columns[0][-1] - columns[0][0] < FLAT_MIB,
        "flat descriptors": columns[1][-1] - columns[1][0] < FLAT_DESCRIPTORS,
        "a clean log and exit": clean,
    }
    for name, good in checks.items():
        print(f"{name}: {'yes' if good else 'NO'}")
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
