import math

import numpy as np
import pytest

from harness.backends import full_pass
from harness.cases import CASES
from harness.ggufs.tiny import MASK
from harness.server import events_of

WARM = {"max_tokens": 6, "temperature": 1}


def texts(response):
    return [choice["text"] for choice in response.json()["choices"]]


def test_choices_of_several_prompts_are_each_admitted_and_have_seeds_of_their_own(tiny):
    def admissions():
        memory = tiny.memory()
        return memory["context_pool_reuses"] + memory["context_pool_misses"]

    before = admissions()
    response = tiny.complete(["a", "bc"], n=3, seed=5, **WARM)
    assert admissions() == before + 6
    alone = [texts(tiny.complete(p, seed=5 + i, **WARM))[0] for p in ("a", "bc") for i in range(3)]
    assert texts(response) == alone
    assert response.json()["usage"]["prompt_tokens"] == 3
    streamed = [""] * 6
    *chunks, _ = events_of(tiny.complete(["a", "bc"], n=3, seed=5, stream=True, **WARM))
    for (choice,) in (chunk["choices"] for chunk in chunks):
        streamed[choice["index"]] += choice["text"]
    assert (streamed, chunks[-1]["usage"]["completion_tokens"]) == (alone, 36)


def test_n_on_the_chat_route_through_the_stream_helper(toy):
    with toy.sdk.chat.completions.stream(model="any", n=2, **CASES["hello"]["request"]) as stream:
        assert [c.message.content for c in stream.get_final_completion().choices] == [
            "Hello there!"
        ] * 2


def test_leaving_ends_every_choice_running_or_queued(serve):
    server = serve("-np", 4)
    with server.endless_request(n=7) as response:
        server.wait_for_memory(active_requests=3, queued_requests=1)
    assert server.closing_record(response)["cause"] == "cancelled"
    server.assert_all_released()


def test_token_prompts_and_echo(tiny):
    tokens = tiny.http.post("/tokenize", json={"content": "Hello"}).json()["tokens"]
    (plain,) = texts(tiny.complete("Hello", max_tokens=4))
    assert texts(tiny.complete(tokens, max_tokens=4)) == [plain]
    assert texts(tiny.complete([tokens, "Hello"], max_tokens=4, echo=True)) == ["Hello" + plain] * 2
    for bad in ([-1], [320], [], [320, "a"]):
        assert tiny.complete(bad).json()["error"]["param"] == "prompt"


def test_logprobs_are_those_of_the_step_that_settled_the_token(tiny, tiny_file):
    logits = full_pass(tiny_file, np.array([40, 41, MASK], np.int32), backend="llama")[2]
    logits[MASK] = -np.inf
    expected = np.sort(logits - np.log(np.exp(logits).sum()))[::-1]
    found = tiny.complete([40, 41], max_tokens=1, logprobs=3).json()["choices"][0]["logprobs"]
    assert found["token_logprobs"] == pytest.approx(expected[:1], abs=0.01)
    assert sorted(found["top_logprobs"][0].values(), reverse=True) == pytest.approx(
        expected[:3], abs=0.01
    )


@pytest.mark.parametrize(
    ("name", "stop", "text"),
    [("thinking", None, "It is 12."), ("multibyte", None, None), ("canvases", ", 3", "1, 2")],
)
def test_logprobs_cover_the_answer_and_nothing_else(toy, name, stop, text):
    body = CASES[name]["request"] | {"logprobs": True, "top_logprobs": 2, "stop": stop}
    whole = toy.chat(**body).json()["choices"][0]["logprobs"]["content"]
    *chunks, _ = events_of(toy.chat(**body, stream=True))
    streamed = [
        e for c in chunks for e in (c["choices"][0].get("logprobs") or {}).get("content", [])
    ]
    for entries in (whole, streamed):
        assert b"".join(bytes(e["bytes"]) for e in entries).decode() == (
            text or CASES[name]["expect"]["content"]
        )
        assert all(math.exp(e["logprob"]) > 0.9 and len(e["top_logprobs"]) == 2 for e in entries)


def test_logit_bias_on_both_kinds_of_model(tiny, toy):
    for server in (tiny, toy):
        (token,) = server.http.post("/tokenize", json={"content": "z"}).json()["tokens"]
        assert texts(server.complete(max_tokens=3, logit_bias={token: 100})) == ["zzz"]


@pytest.mark.parametrize("field", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_penalty_lessens_repetition(tiny, field):
    def distinct(**fields):
        reply = tiny.complete(max_tokens=24, logprobs=0, **fields).json()
        return len(set(reply["choices"][0]["logprobs"]["tokens"]))

    assert distinct(**{field: 2}) > distinct()
