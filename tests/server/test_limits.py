"""Limits on what a client sends, and the routes that generate nothing."""

import gc
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from denoised.api.http.limiter import BodyLimiter
from denoised.errors import IntakeFull
from denoised.serving.backlog import Backlog
from denoised.settings import Settings
from harness.server import PATIENCE, peak_resident_mib, wait_until

USER = {"role": "user", "content": "x"}
DEEP_CALL = USER | {"tool_calls": [{"function": {"name": "f", "arguments": "[" * 70 + "]" * 70}}]}


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"messages": [USER] * 4097}, "--max-messages"),
        ({"tools": [{}] * 513}, "--max-tools"),
        ({"stop": ["x"] * 65}, "--max-stops"),
        ({"n": 129}, "--max-choices"),
        ({"metadata": json.loads("[" * 64 + "]" * 64)}, "--max-json-depth"),
        ({"messages": [DEEP_CALL]}, "--max-json-depth"),
        ({"metadata": [0] * 1_000_001}, "--max-json-values"),
    ],
)
def test_past_a_limit_the_400_names_it(tiny, fields, flag):
    response = tiny.chat(**fields)
    assert (response.status_code, flag in response.text) == (400, True)


def test_json_in_the_arguments_of_an_item_counts_with_the_bodys(tiny):
    half = [0] * 600_000
    call = {"type": "function_call", "name": "f", "arguments": json.dumps({"a": half})}
    response = tiny.http.post("/v1/responses", json={"input": [call], "padding": half})
    assert (response.status_code, "--max-json-values" in response.text) == (400, True)


def test_prompts_and_choices_multiply(tiny):
    assert "--max-prompts" in tiny.complete(["a"] * 129).text
    assert "--max-choices" in tiny.complete(["a"] * 12, n=12).text


def test_brackets_inside_strings_are_no_depth(tiny):
    assert tiny.chat('\\"[{,' * 200, max_tokens=1).status_code == 200


def test_bodies_are_bounded_one_by_one_and_together(serve):
    server = serve("--max-body-mb", 1, "--max-intake-mb", 1)
    large = {"max_tokens": 1, "padding": "x" * 700_000}
    assert server.complete(padding="x" * (1 << 20)).status_code == 413
    chunked = server.http.post("/tokenize", content=iter([b" " * 600_000] * 2))
    assert (chunked.status_code, "--max-body-mb" in chunked.text) == (413, True)
    address = "127.0.0.1", urlsplit(server.url).port
    head = b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900000\r\n\r\n"
    with socket.create_connection(address) as one, socket.create_connection(address) as other:
        for unfinished in (one, other):
            unfinished.sendall(head + b" " * 800_000)
        # The server reads both at once, so either may be the one that passes the limit.
        (refused, *_), _, _ = select.select([one, other], [], [], PATIENCE)
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert server.complete(max_tokens=1).status_code == 200
    wait_until(lambda: server.complete(**large).status_code == 200)


def test_megabytes_are_tokenised_while_health_answers_and_in_proportion(serve):
    server, answers = serve(), 0
    before = peak_resident_mib(server.process)
    with ThreadPoolExecutor() as pool:
        tokens = pool.submit(server.http.post, "/tokenize", json={"content": "he " * 450_000})
        while not tokens.done():
            answers += server.http.get("/health").is_success
    assert (len(tokens.result().json()["tokens"]), answers > 5) == (900_000, True)
    assert server.chat("word " * 3_400_000).json()["error"]["code"] == "context_length_exceeded"
    assert peak_resident_mib(server.process) - before < 200


def test_tokenize_and_back(toy):
    body = {"content": "<|turn>é", "add_special": True, "with_pieces": True}
    entries = toy.http.post("/tokenize", json=body).json()["tokens"]
    assert [entry["piece"] for entry in entries] == ["<bos>", "<|turn>", [0xC3], [0xA9]]
    back = toy.http.post("/detokenize", json={"tokens": [entry["id"] for entry in entries]})
    assert back.json() == {"content": "<bos><|turn>é"}
    assert toy.http.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"


def test_a_model_by_an_alias_with_slashes(serve):
    server = serve("--alias", "org/name", "-c", 512)
    model = server.sdk.models.retrieve("org/name")
    assert (model.id, model.context_length, model.created > 0) == ("org/name", 512, True)
    assert server.chat(max_tokens=1).json()["model"] == "org/name"


def test_no_full_collection_stalls_the_loop_while_a_large_body_is_held():
    limiter, usual = BodyLimiter(Settings(), workers=None), gc.get_threshold()
    limiter.change(0, 64 << 20)
    full_collections = gc.get_stats()[2]["collections"]
    body = [[] for _ in range(2_000_000)]
    assert body and gc.get_stats()[2]["collections"] == full_collections
    limiter.release(64 << 20)
    assert gc.get_threshold() == usual


def test_when_unsent_replies_together_pass_the_limit_only_the_largest_is_ended():
    backlog = Backlog(1)
    small_errors = []
    large_errors = []
    small = backlog.open(small_errors.append)
    large = backlog.open(large_errors.append)
    large.add(SimpleNamespace(memory=800_000))
    small.add(SimpleNamespace(memory=400_000))
    (error,) = large_errors
    assert isinstance(error, IntakeFull) and error.retry_after
    assert (small_errors, backlog.total) == ([], 400_000)
