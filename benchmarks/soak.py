"""Every feature, with departures, bad input and engine kills, on the toy canvas model.

Usage: .venv/bin/python -m benchmarks.soak [minutes, 20 if left out]
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
    """Sends a random request, and returns a word for how it went."""
    case = rng.choice(TEXT_CASES)
    body = {"stream": rng.random() < 0.5}
    takes_any_answer = rng.random() < 0.3
    if takes_any_answer:
        path, fields = rng.choice(OTHERS)
        body |= {"messages": case["request"]["messages"], "max_tokens": 24, "canvas_steps": 4}
    else:
        path = CHAT
        fields = rng.choice(HARMLESS)
        body = case["request"] | body
    body |= fields

    (manner,) = rng.choices(["waits", "leaves", "sends bad input"], weights=[70, 15, 15])
    data = json.dumps(body)
    if manner == "sends bad input":
        data = rng.choice([data[: rng.randrange(len(data))], json.dumps(body | {"top_p": 7})])
    patience = rng.uniform(0.005, 0.2) if manner == "leaves" else PATIENCE
    try:
        response = server.http.post(
            path, content=data, timeout=httpx.Timeout(PATIENCE, read=patience)
        )
    except httpx.ReadTimeout:
        return "left" if manner == "leaves" else "waited for ever"
    if response.status_code == 429 or (response.status_code == 400 and manner == "sends bad input"):
        return str(response.status_code)
    return outcome_of(response, None if takes_any_answer else case["expect"]["content"])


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


def client(server, seed, until):
    """Returns the count of each outcome, and the seconds of the longest request."""
    rng = random.Random(seed)
    outcomes = Counter()
    longest = 0.0
    while (began := time.monotonic()) < until:
        outcome = one_request(server, rng)
        outcomes[outcome] += 1
        longest = max(longest, time.monotonic() - began)
        if outcome == "429":
            time.sleep(0.5)
    return outcomes, longest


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
    flags = ["--max-queue-requests", 4, "-np", 3, "-t", 1]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), "-m", DATA / "toy-canvas.gguf", *flags) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        server.memory()
        until = time.monotonic() + seconds
        clients = [pool.submit(client, server, seed, until) for seed in range(CLIENTS)]
        readings = watch(server, seconds)
        counts, waits = zip(*(future.result() for future in clients), strict=True)
        server.assert_all_released()
        server.stop()
        closing = [record for record in server.records() if record["event"] in CLOSING]
        clean = "Traceback" not in server.log and server.process.returncode == 0
    outcomes = sum(counts, Counter())
    closed = sorted(record["request_id"] for record in closing)
    print(f"{outcomes.total()} requests: {dict(outcomes)}")
    print(f"{len(closed)} closing records; longest wait {max(waits):.1f} s")
    for name, values in readings.items():
        print(f"{name}, by round: {', '.join(map(str, values))}")
    growth = {name: values[-1] - values[0] for name, values in readings.items()}
    checks = {
        "only expected outcomes": outcomes.keys() <= EXPECTED,
        "one closing record each": closed == list(range(1, outcomes.total() + 1)),
        "flat memory": growth["HTTP MiB"] < FLAT_MIB,
        "flat descriptors": growth["HTTP descriptors"] < FLAT_DESCRIPTORS,
        "a clean log and exit": clean,
    }
    for name, good in checks.items():
        print(f"{name}: {'yes' if good else 'NO'}")
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
