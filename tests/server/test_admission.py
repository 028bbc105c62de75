"""The gate and the pool on a real server."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import httpx
import pytest

from harness.server import CLOSING, SLOWEST, events_of, refusal, wait_until
from tests.server.test_faults import connect, post
from tests.support.recorded import RANDOM_CANVAS

# 1 MiB for 16 tokens, and room for 2,560 of them.
TIGHT = ["--bytes-per-token", 65536, "--model-memory-mb", 10, "--memory-safety-margin-mb", 10]
TIGHT += ["--memory-limit-mb", 180]
ONE_WARM_CONTEXT = "--context-pool-size", 1, "--context-pool-strict"


def test_the_head_waits_nobody_passes_and_memory_says_why(serve, threads):
    server = serve(*TIGHT, "--context-pool-size", 0)
    assert server.memory()["largest_context_now"] == 2560
    with server.endless_request(n_ctx=2000):
        memory = server.memory()
        assert (memory["free_budget_mib"], memory["largest_context_now"]) == (35, 560)
        assert (memory["default_requests_that_fit"], memory["binding_limit"]) == (1, "memory_limit")
        replies = []
        for n_ctx in (1000, 100):
            replies.append(threads.submit(server.complete, "secret", max_tokens=2, n_ctx=n_ctx))
            server.wait_for_memory(queued_requests=len(replies))
        memory = server.memory()
        queued = [(e["request_id"], e["cost_mib"], e["waits_for"]) for e in memory["queued"]]
        assert queued == [(2, 62.5, "memory_limit"), (3, 6.25, "queue_order")]
        assert memory["default_requests_that_fit"] == memory["largest_context_now"] == 0
        assert "secret" not in str(memory)
    records = [server.closing_record(reply.result()) for reply in replies]
    assert [(r["queue_place"], r["waited_for"]) for r in records] == [
        (0, ["memory_limit"]),
        (1, ["queue_order"]),
    ]
    assert [r["request_id"] for r in server.records("request_memory_admitted")] == [1, 2, 3]
    server.assert_all_released()


def test_each_refusal_has_its_status_its_cause_and_its_numbers(serve, threads):
    # Two servers, so that the queue stays full for as long as the test needs.
    server = serve(*TIGHT, "-np", 1, "--max-queue-requests", 1)
    with server.held_request():
        waiter = threads.submit(server.complete, max_tokens=1)
        server.wait_for_memory(queued_requests=1)
        full = server.complete()
        never = server.complete(n_ctx=4000)
    assert waiter.result().status_code == 200
    hurried = serve(*TIGHT, *ONE_WARM_CONTEXT, "--queue-timeout-ms", 100)
    with hurried.held_request():
        late = hurried.complete(stream=True)
    assert [each.status_code for each in (full, never, late)] == [429, 400, 503]
    assert "250.0 MiB" in never.text
    assert "32.0 MiB" in never.text
    assert all(1 <= int(each.headers["retry-after"]) <= 60 for each in (full, late))
    facts = {"cause": "queue_full", "max_queue_requests": 1}
    assert facts.items() <= server.closing_record(full).items()
    facts = {"cause": "memory_limit_exceeded", "needed_bytes": 250 << 20, "budget_bytes": 32 << 20}
    assert facts.items() <= server.closing_record(never).items()
    facts = {"cause": "queue_timeout", "queue_timeout_ms": 100, "waited_for": ["context_pool"]}
    assert facts.items() <= hurried.closing_record(late).items()
    server.assert_all_released()
    hurried.assert_all_released()


def test_no_limit_counts_for_more_than_the_machine_has(serve):
    server = serve("--memory-limit-mb", 1 << 30)
    assert server.memory()["memory_limit_bytes"] == server.memory()["os_total_physical_bytes"]
    assert server.complete(n_ctx=1 << 31).json()["error"]["code"] == "memory_limit_exceeded"


def test_a_budget_that_can_serve_nothing_fails_at_start_up(tiny_file):
    assert "limited to 100 MiB" in refusal("-m", tiny_file, "--memory-limit-mb", 100)


@pytest.mark.slow  # it waits out the seconds for which the status is held back
def test_a_stream_that_waits_long_gets_a_200_keep_alives_and_then_an_error_event(serve):
    server = serve("-np", 1, "--queue-timeout-ms", 5000, "--sse-ping-interval", 0.1)
    with server.held_request():
        response = server.chat(stream=True)
    *chunks, last = events_of(response)
    assert (response.status_code, last["error"]["code"]) == (200, "queue_timeout")
    assert "\n: ping" in response.text
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas[0]["role"] == "assistant"
    assert deltas[1:] == [{}] * max(len(deltas) - 1, 1)


def test_a_client_that_leaves_the_queue_never_starts(serve):
    server = serve("--serialize-generation")
    with server.held_request() as running:
        with connect(server) as client:
            client.sendall(post('{"prompt": "Hi"}'))
            server.wait_for_memory(queued_requests=1)
        server.wait_for_memory(queued_requests=0)
    server.assert_all_released()
    server.closing_record(running)
    assert len(server.records("request_memory_admitted")) == 1


def test_a_strict_pool_makes_no_fresh_context(serve):
    server = serve("--context-pool-strict", "--context-pool-n-ctx", 64)
    assert server.complete("x" * 64).json()["error"]["code"] == "context_length_exceeded"
    assert server.complete("x" * 60).json()["usage"]["completion_tokens"] == 4
    assert server.memory()["context_pool_misses"] == 0


@pytest.mark.parametrize("canvas", [False, True])
def test_no_request_sees_the_tokens_that_another_left(serve, tiny_file, canvas):
    flags = "--context-pool-size", 1, "--no-context-pool-clear", "--seed", 1, "--canvas-steps", 2
    server = serve(*flags, model=RANDOM_CANVAS if canvas else tiny_file)
    untouched = server.complete(max_tokens=24).json()["choices"]
    for other in ("a secret " * 90, "another " * 9):
        assert server.complete(other, max_tokens=24).status_code == 200
        assert server.complete(max_tokens=24).json()["choices"] == untouched
    assert server.complete(max_tokens=24, n_ctx=9000).json()["choices"] == untouched


@pytest.mark.slow  # a soak
def test_500_mixed_requests_from_32_clients_on_a_tight_budget(serve):
    server = serve(
        *TIGHT,
        "--context-pool-size",
        2,
        "--context-pool-n-ctx",
        256,
        "--max-queue-requests",
        30,
        "-t",
        1,
    )

    def one(number):
        rng = random.Random(number)
        body = {
            "prompt": "x" * rng.choice([1, 40, 300]),
            "max_tokens": rng.choice([1, 8, 20]),
            "n_ctx": rng.choice([None, None, None, 30, 900, 1800, 3000]),
            "temperature": rng.choice([0, 1, 1, 1, 1, 1, "hot"]),
            "stream": rng.random() < 0.5,
        }
        if number % 5:
            return server.http.post("/completion", json=body).status_code
        leaver = body | SLOWEST | {"max_tokens": 200, "n_ctx": None}
        patience = httpx.Timeout(60, read=rng.uniform(0.01, 0.3))
        with (
            suppress(httpx.ReadTimeout),
            server.http.stream("POST", "/completion", json=leaver, timeout=patience),
        ):
            pass
        return "left"

    with ThreadPoolExecutor(32) as clients:
        outcomes = Counter(clients.map(one, range(500)))
    assert {200, 400, "left"} <= outcomes.keys() <= {200, 400, 429, "left"}
    server.assert_all_released()
    closed = wait_until(
        lambda: (
            len(found := [r for r in server.records() if r["event"] in CLOSING]) >= 500 and found
        )
    )
    assert sorted(record["request_id"] for record in closed) == list(range(1, 501))
    assert "generation_failed" not in {record.get("cause") for record in closed}
    assert 100 < server.memory()["peak_request_memory_mib"] <= 128
    assert "Traceback" not in server.log


def test_in_a_flood_of_200_all_are_refused_while_one_runs_and_health_answers(serve, threads):
    server = serve("-np", 1, "--max-queue-requests", 20, "--queue-timeout-ms", 2000, "-t", 1)
    with server.held_request():
        flood = [threads.submit(server.complete) for _ in range(200)]
        while wait(flood, timeout=0.05).not_done:
            assert server.http.get("/health").status_code == 200
        assert server.memory()["active_requests"] == 1
    assert {each.result().status_code for each in flood} == {429, 503}
    server.assert_all_released()
