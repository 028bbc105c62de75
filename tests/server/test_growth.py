"""Contexts that grow, on a real server: no hidden limit, and long work beside short work."""

import json
from contextlib import ExitStack

import pytest

from harness.backends import some_tokens
from harness.ggufs import blocks
from harness.ggufs.tiny import write_masked
from harness.server import Server, events_of, wait_until
from tests.support.recorded import RANDOM_CANVAS

# A context costs 1 MiB for 16 tokens, and requests may take 2,560 tokens together.
TIGHT = ["--bytes-per-token", 65536, "--model-memory-mb", 10, "--memory-safety-margin-mb", 10]
TIGHT += ["--memory-limit-mb", 180, "--context-pool-size", 0, "--ctx-headroom", 256, "-t", 1]
QUICK = {"diffusion_steps": 48, "block_steps": 2, "canvas_steps": 1, "canvas_length": 64}
ENDLESS = {"ignore_eos": True, "seed": 1, "temperature": 1}


def with_context(architecture, tokens):
    return {f"{architecture}.context_length": tokens}


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "m.gguf"
    return blocks.write_nemotron(path, keys=with_context("mistral3", 131072))


@pytest.fixture(scope="module")
def long(tmp_path_factory, long_file):
    """The tiny Nemotron with a published context length, and default flags."""
    with Server(tmp_path_factory.mktemp("server"), "-m", long_file, "-t", 1) as server:
        yield server
        assert "Traceback" not in server.log


def prompt(length, seed=1):
    return some_tokens(length, 280, seed).tolist()


def opened(server, stack, **fields):
    """Starts a stream that holds its place until the stack is closed."""
    body = {"prompt": "Hi", "stream": True} | ENDLESS | fields
    return stack.enter_context(server.http.stream("POST", "/v1/completions", json=body))


def text_of(response):
    chunks = [chunk for chunk in events_of(response) if chunk != "[DONE]"]
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def test_with_no_limit_a_reply_outgrows_its_warm_context_and_ends_with_the_models(serve):
    server = serve("--context-pool-n-ctx", 1024, "-t", 1, model=RANDOM_CANVAS)
    response = server.complete(prompt(700), **QUICK, ignore_eos=True)
    usage = response.json()["usage"]
    assert 4096 - 64 < usage["total_tokens"] <= 4096
    record = server.closing_record(response)
    assert (
        record["allocation"]["context_reused"]
        and record["allocation"]["n_ctx"] == usage["total_tokens"]
    )
    assert (record["context_growths"], record["pauses"]) == (3, 0)
    assert server.memory()["context_growths"] == 3
    assert "denoised_context_growths_total 3.0" in server.http.get("/metrics").text
    server.assert_all_released()


def test_a_masked_reply_with_no_limit_runs_to_the_end_of_the_context(serve, tmp_path):
    path = write_masked(tmp_path / "m.gguf", keys=with_context("llada", 2400))
    server = serve("-t", 1, model=path)
    reply = server.http.post("/v1/completions", json={"prompt": "Hi", "diffusion_steps": 4}).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
        2400,
        "length",
    )
    assert reply["usage"]["steps"] == 4 * 9 + 2


def test_a_huge_limit_reserves_only_what_the_reply_uses(long):
    def admitted(max_tokens):
        response = long.complete(
            prompt(9000), max_tokens=max_tokens, regex="[a-z]{40}", cache_prompt=False
        )
        return long.closing_record(response)["allocation"]

    huge = admitted(128_000)
    assert huge["n_ctx"] == 9000 + 2048
    assert huge["request_est_mib"] == admitted(2048)["request_est_mib"]


def test_huge_limits_keep_nobody_waiting_under_a_memory_limit(serve, long_file):
    server = serve("--memory-limit-mb", 700, "-t", 1, model=long_file)
    with ExitStack() as stack:
        for _ in range(2):
            opened(server, stack, max_tokens=100_000)
        response = server.complete("Hi", max_tokens=4)
        assert server.memory()["active_requests"] == 2
    assert server.closing_record(response)["waited_for"] == []
    server.assert_all_released()


def test_a_request_that_lacks_only_a_warm_context_gets_a_fresh_one(long):
    with ExitStack() as stack:
        for _ in range(4):
            opened(long, stack)
        assert long.memory()["context_pool_available"] == 0
        record = long.closing_record(long.complete("Hi", max_tokens=4))
        assert long.memory()["active_requests"] == 4
    assert (record["waited_for"], record["allocation"]["context_reused"]) == ([], False)
    long.assert_all_released()


def test_a_short_request_passes_one_that_waits_only_for_memory(serve, threads, long_file):
    flags = [*TIGHT, "--context-pool-size", 1, "--context-pool-n-ctx", 256]
    server = serve(*flags, "--memory-limit-mb", 1200, model=long_file)
    with ExitStack() as stack, server.engine_paused():
        opened(server, stack, n_ctx=12_000)
        waiting = threads.submit(server.complete, n_ctx=12_000, max_tokens=1)
        server.wait_for_memory(queued_requests=1)
        short = threads.submit(server.complete, "Hi", max_tokens=4)
        server.wait_for_memory(active_requests=2, queued_requests=1)
    assert short.result().status_code == waiting.result().status_code == 200


@pytest.mark.parametrize("cache_prompt", [True, False])
def test_prompts_of_one_request_prefill_what_they_share_once(long, cache_prompt):
    shared = prompt(1600, seed=2 + cache_prompt)
    prompts = [[*shared, 50 + index, 9] for index in range(3)]
    fields = {"max_tokens": 6, "cache_prompt": cache_prompt, "temperature": 0}
    reply = long.complete(prompts, **fields).json()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 2 * 1600
    alone = long.complete(prompts[2], **fields | {"cache_prompt": False}).json()
    assert alone["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert reply["choices"][2]["text"] == alone["choices"][0]["text"]


@pytest.mark.parametrize("family", ["llada", "llada2", "nemotron", "canvas"])
def test_replies_that_are_paused_for_memory_are_those_that_run_alone(
    serve, tmp_path, tiny_file, long_file, family
):
    path = {"llada": tiny_file, "nemotron": long_file, "canvas": RANDOM_CANVAS}.get(family)
    server = serve(*TIGHT, model=path or blocks.write_llada2(tmp_path / "m.gguf", "2.0"))
    fields = QUICK | {"prompt": prompt(300), "max_tokens": 640}
    with ExitStack() as stack:
        alone = text_of(opened(server, stack, **fields))
        with server.engine_paused():
            streams = [opened(server, stack, **fields) for _ in range(3)]
        assert [text_of(stream) for stream in streams] == [alone] * 3
    records = [server.closing_record(stream) for stream in streams]
    assert [record["output_tokens"] for record in records] == [640] * 3
    assert records[0]["pauses"] == 0 < records[2]["pauses"] and records[2]["timing_s"]["paused"] > 0
    memory = server.memory()
    assert memory["pauses"] == sum(record["pauses"] for record in records)
    assert memory["peak_request_memory_mib"] <= 160
    server.assert_all_released()


@pytest.fixture
def stuck(serve, long_file):
    """A server whose first request runs for long, and leaves a second no room to grow."""
    server = serve(*TIGHT, "--sse-ping-interval", 0.05, "--memory-limit-mb", 8052, model=long_file)
    with ExitStack() as stack:
        opened(server, stack, n_ctx=128_000)
        server.first = stack
        yield server


def test_a_paused_stream_stays_alive_and_goes_on_when_there_is_room(stuck):
    with ExitStack() as stack:
        stream = opened(stuck, stack, max_tokens=600)
        stuck.wait_for_memory(paused_requests=1)
        entry = stuck.memory()["running"][1]
        assert (entry["paused"], entry["waits_for"]) == (True, "memory_limit")
        assert "denoised_requests_paused 1.0" in stuck.http.get("/metrics").text
        lines = stream.iter_lines()
        wait_until(lambda: next(lines).startswith(": ping"))
        stuck.first.close()
        *_, last, _ = (line for line in lines if line.startswith("data: "))
    assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == 600


def test_a_paused_request_can_be_cancelled_and_can_lose_its_engine(stuck):
    with ExitStack() as stack:
        left = opened(stuck, stack, max_tokens=600)
        stuck.wait_for_memory(paused_requests=1)
    assert stuck.closing_record(left)["cause"] == "cancelled"
    with ExitStack() as stack:
        lost = opened(stuck, stack, max_tokens=600)
        stuck.wait_for_memory(paused_requests=1)
        stuck.engine.kill()
        assert list(events_of(lost))[-1]["error"]["code"] == "engine_lost"
    stuck.assert_all_released()


@pytest.mark.slow  # it waits for a timeout
def test_a_paused_request_times_out(stuck):
    response = stuck.complete("Hi", **ENDLESS, max_tokens=600, request_timeout=10)
    assert response.status_code == 504
    assert stuck.closing_record(response)["pauses"] == 1


def test_a_limit_is_lowered_to_what_the_memory_can_hold(serve):
    server = serve(*TIGHT, model=RANDOM_CANVAS)
    response = server.complete(prompt(500), **QUICK, ignore_eos=True)
    reply = response.json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
        2548,
        "length",
    )
    assert server.closing_record(response)["pauses"] == 1  # its last context does not fit twice
