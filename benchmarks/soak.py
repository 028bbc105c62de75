"""Every feature, with departures, bad input, pauses and engine kills, on the toy canvas model.

Usage: .venv/bin/python -m benchmarks.soak [minutes, 20 if left out]
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from harness.cases import CASES, DATA
from harness.server import CLOSING, Server, events_of

CLIENTS = 8
ROUNDS = 10  # each round but the last ends with a kill
PATIENCE = 60  # a client that waits this long counts as waiting for ever
TEXT_CASES = [case for case in CASES.values() if "content" in case["expect"]]
EXPECTED = {"right", "answered", "left", "400", "429", "engine_lost", "deadline_exceeded"}
FLAT_MIB = 20
FLAT_DESCRIPTORS = 2 * CLIENTS
# The limit leaves room for two fresh contexts, and three requests run at once.
TIGHT_MEMORY = ["--context-pool-size", 1, "--context-pool-n-ctx", 512, "--ctx-headroom-tokens", 0]
TIGHT_MEMORY += ["--memory-limit-mb", 580]
CHAT = "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
# With these, a case must still get its own answer.
HARMLESS = [
    {},
    {"n": 3},
    {"n_ctx": 3000},
    {"logprobs": True, "top_logprobs": 20},
    {"cache_prompt": False, "preset": "exact"},
    {"stop": ["never"], "logit_bias": {"5": -1}},
    {"request_timeout": 0.1},
    {"user": "😀" + "a" * 1_000_000},
]
HARMLESS_WHEN_LONG = [{}, {"n": 2}, {"cache_prompt": False}, {"request_timeout": 1}]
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
# These outgrow their contexts, and must get the text that they get alone.
LONG_REQUESTS = [
    CASES[name]["request"] | {"max_tokens": limit, "ignore_eos": True, "seed": 1, "canvas_steps": 2}
    for name, limit in (("hello", 600), ("second-turn", 900), ("result", 1700))
]


@dataclass(frozen=True)
class Result:
    outcome: str
    seconds: float
    request_id: str | None  # of a request that was answered


def long_cases(server: Server) -> list[dict[str, Any]]:
    """Sends each long request alone, and returns cases that expect those replies."""
    cases = []
    for request in LONG_REQUESTS:
        reply = server.http.post(CHAT, json=request).raise_for_status().json()
        cases.append({"request": request, "expect": reply["choices"][0]["message"]})
    assert not server.memory()["pauses"]
    return cases


def one_request(server, rng, long_ones):
    """Sends a random request. Returns a word for how it went, and its id if it was answered."""
    (kind,) = rng.choices(["short", "long", "any answer"], weights=[60, 10, 30])
    case = rng.choice(long_ones if kind == "long" else TEXT_CASES)
    body = {"stream": rng.random() < 0.5}
    takes_any_answer = kind == "any answer"
    if takes_any_answer:
        path, fields = rng.choice(OTHERS)
        body |= {"messages": case["request"]["messages"], "max_tokens": 24, "canvas_steps": 4}
    else:
        path = CHAT
        fields = rng.choice(HARMLESS if kind == "short" else HARMLESS_WHEN_LONG)
        body = case["request"] | body
    body |= fields

    (manner,) = rng.choices(["waits", "leaves", "sends bad input"], weights=[70, 15, 15])
    data = json.dumps(body)
    if manner == "sends bad input":
        data = rng.choice([data[: rng.randrange(len(data))], json.dumps(body | {"top_p": 7})])
    patience = PATIENCE
    if manner == "leaves":
        patience = rng.uniform(0.005, 2 if kind == "long" else 0.2)
    try:
        response = server.http.post(
            path, content=data, timeout=httpx.Timeout(PATIENCE, read=patience)
        )
    except httpx.ReadTimeout:
        return ("left" if manner == "leaves" else "waited for ever"), None
    if response.status_code == 429 or (response.status_code == 400 and manner == "sends bad input"):
        return str(response.status_code), None
    expected_text = None if takes_any_answer else case["expect"]["content"]
    return outcome_of(response, expected_text), response.headers["x-request-id"]


def outcome_of(response, expected_text):
    if "event-stream" in response.headers["content-type"]:
        replies = [event for event in events_of(response) if event != "[DONE]"]
        holder = "delta"
    else:
        replies = [response.json()]
        holder = "message"
    if replies[-1].get("error"):
        return replies[-1]["error"]["code"]
    if expected_text is None:
        return "answered"
    first = [choice for reply in replies for choice in reply["choices"] if choice["index"] == 0]
    text = "".join(choice[holder].get("content", "") for choice in first)
    return "right" if text == expected_text else "wrong"


def client(server, seed, until, long_ones):
    rng = random.Random(seed)
    results = []
    while (began := time.monotonic()) < until:
        outcome, request_id = one_request(server, rng, long_ones)
        results.append(Result(outcome, time.monotonic() - began, request_id))
        if outcome == "429":
            time.sleep(0.5)
    return results


def watch(server, seconds):
    """Ends each round but the last with a kill. Returns each figure's reading for each round."""
    readings = defaultdict(list)
    for index in range(ROUNDS):
        time.sleep(seconds / ROUNDS - 0.2)
        processes = {"HTTP": psutil.Process(server.process.pid), "engine": server.engine}
        for name, process in processes.items():
            readings[f"{name} MiB"].append(process.memory_info().rss >> 20)
            readings[f"{name} descriptors"].append(process.num_fds())
        if index < ROUNDS - 1:
            processes["engine"].kill()
    return readings


def main(minutes=20):
    seconds = 60 * float(minutes)
    flags = ["--max-queue-requests", 4, "-np", 3, "-t", 1, *TIGHT_MEMORY]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), "-m", DATA / "toy-canvas.gguf", *flags) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        long_ones = long_cases(server)
        until = time.monotonic() + seconds
        clients = [pool.submit(client, server, seed, until, long_ones) for seed in range(CLIENTS)]
        readings = watch(server, seconds)
        results = [result for future in clients for result in future.result()]
        server.assert_all_released()
        memory = server.memory()
        server.stop()
        closing = [record for record in server.records() if record["event"] in CLOSING]
        clean = "Traceback" not in server.log and server.process.returncode == 0
    outcomes = Counter(result.outcome for result in results)
    longest = max(result.seconds for result in results)
    paused = {record["x_request_id"] for record in closing if record.get("pauses")}
    after_a_pause = Counter(result.outcome for result in results if result.request_id in paused)
    closed = sorted(record["request_id"] for record in closing)
    print(f"{outcomes.total()} requests: {dict(outcomes)}")
    print(f"{len(closed)} closing records; longest wait {longest:.1f} s")
    print(f"{memory['context_growths']} growths and {memory['pauses']} pauses")
    print(f"after a pause: {dict(after_a_pause)}")
    for name, values in readings.items():
        print(f"{name}, by round: {', '.join(map(str, values))}")
    growth = {name: values[-1] - values[0] for name, values in readings.items()}
    checks = {
        "only expected outcomes": outcomes.keys() <= EXPECTED,
        "one closing record each": closed == list(range(1, len(long_ones) + len(results) + 1)),
        "contexts grew": memory["context_growths"] > len(long_ones),
        "paused replies were compared": after_a_pause["right"] > 0,
        "flat memory": growth["HTTP MiB"] < FLAT_MIB,
        "flat descriptors": growth["HTTP descriptors"] < FLAT_DESCRIPTORS,
        "a clean log and exit": clean,
    }
    for name, good in checks.items():
        print(f"{name}: {'yes' if good else 'NO'}")
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
