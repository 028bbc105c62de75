import socket
from itertools import pairwise

import httpx
import pytest

from harness.cases import CASES
from harness.server import PATIENCE, events_of


def frames(server, path="/v1/chat/completions", **body):
    with server.http.stream("POST", path, json=body | {"stream": True, "diffusing": True}) as reply:
        *chunks, done = events_of(reply)
    assert done == "[DONE]"
    return [each for each in chunks if "diffusion_meta" in each], chunks


def text_of(frame):
    (choice,) = frame["choices"]
    return choice["text"] if "text" in choice else choice["delta"]["content"]


@pytest.mark.parametrize("name", CASES)
def test_the_last_frame_is_the_ordinary_reply(toy, name):
    case = CASES[name]
    (*drafts, last), chunks = frames(toy, **case["request"])
    delta, expected = last["choices"][0]["delta"], case["expect"]
    assert delta["content"] == expected.get("content", "")
    assert delta.get("reasoning_content") == expected.get("reasoning_content")
    assert last["choices"][0]["finish_reason"] == expected["finish_reason"]
    assert sum("tool_calls" in each["choices"][0]["delta"] for each in chunks) == len(
        expected.get("tool_calls", [])
    )
    assert last is chunks[-1] and last["diffusion_meta"]["diffusion_progress"] == 1
    assert all(each["diffusion_meta"]["diffusion_progress"] < 1 for each in drafts)
    assert not any("<|" in text_of(each) for each in drafts if name != "verbatim")


@pytest.mark.parametrize("fields", [{}, {"regex": "[ -~]{40}"}, {"suffix": "end"}, {"stop": "a"}])
@pytest.mark.parametrize("name", ["tiny", "toy"])
def test_spans_spell_the_text_and_what_is_settled_stays(request, name, fields):
    server, body = (
        request.getfixturevalue(name),
        {"prompt": "Hi", "max_tokens": 40, "seed": 1} | fields,
    )
    body["logit_bias"] = dict.fromkeys(range(16), -100)  # no marker ends it at once
    found, _ = frames(server, "/v1/completions", **body)
    final = server.complete(**body).json()["choices"][0]["text"]
    assert text_of(found[-1]) == final
    spans = [each["diffusion_meta"]["spans"] for each in found]
    for frame, own in zip(found, spans, strict=True):
        assert "".join(span["text"] for span in own) == text_of(frame)
        assert all(0 <= span["confidence"] <= 1 for span in own)
        assert not (own and own[0]["settled"]) or final.startswith(own[0]["text"])
    # A grammar may refuse every guess of a random model.
    assert "regex" in fields or any(not span["settled"] for own in spans for span in own)
    progress = [each["diffusion_meta"]["diffusion_progress"] for each in found]
    assert all(a <= b for a, b in pairwise(progress))


def test_the_sdk_reads_it_as_mercurys_clients_do(toy):
    shown, case = None, CASES["canvases"]
    for chunk in toy.sdk.chat.completions.create(
        model="any", stream=True, extra_body={"diffusing": True}, **case["request"]
    ):
        shown = chunk.choices[0].delta.content
    assert shown == case["expect"]["content"]


def test_a_slow_reader_gets_fewer_frames(tiny):
    small_window = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)]
    body = {"prompt": "Hi", "max_tokens": 600, "stream": True, "diffusing": True, "seed": 1}
    with (
        httpx.Client(
            transport=httpx.HTTPTransport(socket_options=small_window), timeout=PATIENCE
        ) as client,
        client.stream("POST", f"{tiny.url}/v1/completions", json=body) as reply,
    ):
        steps = tiny.closing_record(reply)["steps"]
        *found, _ = events_of(reply)
    assert len(found) < steps / 3
    assert (
        text_of(found[-1])
        == tiny.complete("Hi", max_tokens=600, seed=1).json()["choices"][0]["text"]
    )


def test_it_needs_a_stream_and_is_absent_unless_asked_for(tiny):
    refusals = (
        tiny.chat(diffusing=True),
        tiny.http.post("/v1/responses", json={"input": "a", "diffusing": True, "stream": True}),
    )
    assert {(each.status_code, each.json()["error"]["param"]) for each in refusals} == {
        (400, "diffusing")
    }
    assert "diffusion_meta" not in tiny.chat(stream=True, max_tokens=4).text
