"""Mixed load with departures, bad input and engine kills, on the toy canvas model.

Usage: .venv/bin/python -m scripts.soak [minutes, 20 if left out]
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

from scripts.support.cases import CASES, DATA
from scripts.support.server import CLOSING, Server, events_of

CLIENTS, ROUNDS = 8, 10  # each round but the last ends with a kill
PATIENCE = 60  # a client that waits this long counts as waiting for ever
TEXT_CASES = [case for case in CASES.values() if "content" in case["expect"]]
EXPECTED = {"right", "left", "400", "429", "engine_lost"}
FLAT_MIB, FLAT_DESCRIPTORS = 20, 2 * CLIENTS


def one_request(server, rng):
    case, kind = rng.choice(TEXT_CASES), rng.random()
    body = case["request"] | {"stream": rng.random() < 0.5, "n_ctx": rng.choice([None, None, 9000])}
    data, leaves = json.dumps(body), kind < 0.15
    if kind > 0.85:
        data = rng.choice([data[: rng.randrange(len(data))], json.dumps(body | {"top_p": 7})])
    timeout = httpx.Timeout(PATIENCE, read=rng.uniform(0.005, 0.2) if leaves else PATIENCE)
    try:
        response = server.http.post("/v1/chat/completions", content=data, timeout=timeout)
    except httpx.ReadTimeout:
        return "left" if leaves else "waited for ever"
    if response.status_code in (400, 429):
        return str(response.status_code)
    streamed = "event-stream" in response.headers["content-type"]
    replies = [e for e in events_of(response) if e != "[DONE]"] if streamed else [response.json()]
    if "error" in replies[-1]:
        return replies[-1]["error"]["code"]
    text = "".join(
        r["choices"][0]["delta" if streamed else "message"].get("content", "") for r in replies
    )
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
