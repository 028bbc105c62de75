"""What a benchmark relies on: fixed lengths, a timely first chunk, and the preset's name."""

import json
from contextlib import ExitStack

import pytest

from harness.ggufs import blocks
from harness.server import events_of
from tests.support.preludes import EARLY_STATUS


def lengths(server, end, **fields):
    reply = server.complete(logit_bias={str(end): 100}, max_tokens=70, **fields).json()
    return reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]


@pytest.mark.parametrize("kind", ["tiny", "toy", "starter", "starter's blocks", "2.1", "drafts"])
def test_a_model_that_wants_to_end_at_once_writes_what_is_asked(request, serve, tmp_path, kind):
    path, fields = (
        tmp_path / "m.gguf",
        {"self_speculation": False, "block_steps": 2} if "blocks" in kind else {},
    )
    if kind in ("2.1", "drafts"):
        write = blocks.write_llada2 if kind == "2.1" else blocks.write_nemotron
        server = serve(model=write(path, "2.1" if kind == "2.1" else "mistral3"))
    else:
        server = request.getfixturevalue(kind.partition("'")[0])
    eos = server.http.get("/props").json()["eos_token"]
    (end,) = server.http.post("/tokenize", json={"content": eos}).json()["tokens"]
    assert lengths(server, end, **fields) == (0, "stop")
    assert lengths(server, end, min_tokens=5, **fields) == (5, "stop")
    assert lengths(server, end, min_tokens=37, **fields) == (37, "stop")
    assert lengths(server, end, ignore_eos=True, **fields) == (70, "length")
    written = server.complete(logit_bias={str(end): 100}, max_tokens=9, ignore_eos=True, **fields)
    assert written.json()["choices"][0]["text"]


def test_a_stop_text_counts_only_after_min_tokens(starter):
    reply = starter.complete("1, 2, 3, 4", stop=",", min_tokens=5, max_tokens=20).json()
    assert reply["choices"][0]["text"] == ", 5, 6"


def test_the_flag_holds_for_all_but_a_reply_that_ends_itself(serve):
    server = serve("--ignore-eos")
    assert lengths(server, 2) == (70, "length")
    assert server.complete(regex="ab?").json()["choices"][0]["finish_reason"] == "stop"
    for fields in ({"regex": "a"}, {"suffix": "a"}, {"max_tokens": 2}):
        assert server.complete(min_tokens=3, **fields).json()["error"]["param"] == "min_tokens"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_nothing_is_sent_before_the_first_text(serve, path):
    server = serve("-np", 1, "--sse-ping-interval", 0.3, prelude=EARLY_STATUS)
    chat = [{"role": "user", "content": "Hi"}]
    body = {"messages": chat, "input": chat, "max_tokens": 4, "stream": True}
    with ExitStack() as first:
        first.enter_context(server.held_request())
        with server.http.stream("POST", path, json=body) as queued:
            lines = filter(None, queued.iter_lines())
            assert next(lines).startswith(": ping")
            first.close()
            data = json.loads(next(line for line in lines if line.startswith("data: "))[6:])
    opening = data.get("type") or data["choices"][0]["delta"]["role"]
    assert opening in ("assistant", "response.created", "message_start")


def test_the_reply_and_the_record_name_the_preset_that_ran(serve, tiny):
    server = serve("--preset", "exact")
    for target, fields, name in [
        (tiny, {}, "balanced"),
        (server, {"temperature": 0.5}, "exact"),
        (server, {"preset": "fast"}, "fast"),
        (server, {"dual_cache": True}, "custom"),
    ]:
        response = target.chat(max_tokens=2, **fields)
        assert response.json()["preset"] == target.closing_record(response)["preset"] == name
    assert next(events_of(server.complete(max_tokens=2, stream=True)))["preset"] == "exact"


def test_a_misspelt_field_is_logged_once(serve):
    server = serve()
    others = {"user": "u", "store": False, "prompt_cache_key": "k", "\x1bpreset": 1}
    for name in ("presets", "presets", "Preset", "maxTokens"):
        assert server.chat(max_tokens=1, **{name: 1}, **others).status_code == 200
    server.wait_for_log("maxTokens is ignored; did you mean max_tokens?")
    assert server.log.count("unknown field") == 2 and "presets is ignored" in server.log
