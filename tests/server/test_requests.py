"""The life of a request, on a model with random weights that never ends its reply."""

import httpx
import numpy as np
import openai
import pytest

from harness.ggufs.tiny import write_masked
from harness.server import SLOWEST, events_of, wait_until

CHAT = "/v1/chat/completions"


def test_models_and_health(tiny, tiny_file):
    (model,) = tiny.sdk.models.list()
    assert (model.id, model.architecture, model.path) == ("tiny", "llada", str(tiny_file))
    assert tiny.http.get("/health").json() == {"status": "ok"}


def test_text_arrives_while_the_request_runs_and_leaving_stops_it(tiny):
    with tiny.endless_request() as response:
        events = events_of(response)
        assert next(events)["choices"][0]["text"]
        assert tiny.memory()["active_requests"] == 1
    assert tiny.closing_record(response)["cause"] == "cancelled"
    tiny.assert_all_released()
    engine = tiny.engine
    wait_until(lambda: engine.cpu_percent(0.2) < 10, patience=10)


def test_a_client_that_leaves_a_whole_reply_stops_it(tiny):
    body = {"prompt": "Hello", "max_tokens": 1500} | SLOWEST
    with pytest.raises(httpx.ReadTimeout):
        tiny.http.post("/v1/completions", json=body, timeout=0.3, headers={"x-request-id": "gone"})
    assert (
        tiny.closing_record(httpx.Response(200, headers={"x-request-id": "gone"}))["cause"]
        == "cancelled"
    )


def test_requests_overlap_without_changing_each_other(tiny):
    alone = tiny.complete(max_tokens=20).json()["choices"]
    with tiny.endless_request():
        assert tiny.complete(max_tokens=20).json()["choices"] == alone


def test_a_request_takes_a_warm_context_if_it_fits_and_else_a_fresh_one(tiny):
    before = tiny.memory()
    for prompt_tokens in (5, 3000):
        reply = tiny.complete("x" * prompt_tokens, max_tokens=5, diffusion_steps=2)
        assert reply.json()["usage"]["completion_tokens"] == 5
    for key in ("context_pool_reuses", "context_pool_misses"):
        assert tiny.memory()[key] == before[key] + 1


def test_a_request_leaves_three_records_and_none_holds_its_text(tiny):
    closing = tiny.closing_record(tiny.chat("a secret", max_tokens=4))
    own = [r["event"] for r in tiny.records() if r.get("request_id") == closing["request_id"]]
    assert own == ["request_begin", "request_memory_admitted", "generation_complete"]
    assert closing["tokens"]["output"] == 4
    assert "secret" not in tiny.audit_path.read_text() + tiny.log


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 42}]}, "messages[0].content"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"stop": [1]}, "stop[0]"),
        ({"diffusion_steps": 0}, "diffusion_steps"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_field(tiny, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        tiny.sdk.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "Hi"}], extra_body=fields
        )
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert param in caught.value.message


@pytest.mark.parametrize(
    ("method", "path", "status"), [("GET", "/nope", 404), ("PUT", "/health", 405)]
)
def test_other_errors_have_the_same_shape(tiny, method, path, status):
    response = tiny.http.request(method, path)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_broken_logits_fail_the_request_and_not_the_server(serve, tmp_path):
    def spoil(name, values):
        if name == "token_embd.weight":
            values[4] = np.nan  # "!"

    server = serve(model=write_masked(tmp_path / "m.gguf", spoil=spoil))
    assert server.complete("!", max_tokens=4, temperature=1).status_code == 500
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.sdk.completions.create(model="any", prompt="!", stream=True))
    assert server.complete("?", max_tokens=4).status_code == 200


def test_a_template_file_replaces_the_models_own(serve, tmp_path):
    (tmp_path / "t.jinja").write_text("\ufeff{{ messages[0].content }}!")
    server = serve("--chat-template-file", tmp_path / "t.jinja")
    assert server.chat("abc", max_tokens=1).json()["usage"]["prompt_tokens"] == 4


@pytest.mark.parametrize("architecture", ["dream", "llada-moe", "rnd1"])
def test_the_llama_back_end_serves_every_masked_family(serve, tmp_path, architecture):
    server = serve("--backend", "llama", model=write_masked(tmp_path / "m.gguf", architecture))
    assert server.chat(max_tokens=11).json()["usage"]["completion_tokens"] == 11


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"allowed_token_ids": [70], "logit_bias": {"70": False}}, "none of them can be"),
        (CHAT, {"logit_bias": {"70": 101}}, "from -100 to 100"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": "no"}}, "must be true or false"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "tool_calls"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        ("/v1/responses", {"input": [{"type": "computer_call"}]}, "input[0]"),
        ("/infill", {"input_prefix": "a", "input_suffix": "b", "regex": "c"}, "be constrained"),
    ],
)
def test_a_400_says_what_is_wrong(tiny, path, fields, words):
    chat = {"messages": [{"role": "user", "content": "Hi"}]} if path == CHAT else {}
    response = tiny.http.post(path, json=chat | fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_bug_in_a_route_is_a_500_that_keeps_its_message_from_the_client(serve):
    code = [
        "from denoised.serving.service import Service",
        "def fail(_): raise ValueError('a secret')",
        "Service.metrics = fail",
    ]
    server = serve(prelude="\n".join(code))
    response = server.http.get("/metrics", headers={"connection": "close"})
    assert response.status_code == 500
    assert "its log has the cause" in response.json()["error"]["message"]
    assert "secret" not in response.text
    server.wait_for_log("ValueError")
    assert server.complete(max_tokens=1).is_success
