import pytest

from harness.server import events_of

TURN = "<|im_start|>user\nWrite something.<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("before", "middle", "after"),
    [
        ("1, 2, 3,", " 4, 5, 6, 7,", " 8, 9, 10"),
        ("1, 2, 3,", " 4,", " 5, 6, 7"),
    ],
)
def test_the_starter_writes_only_what_is_missing(starter, before, middle, after):
    (choice,) = starter.sdk.completions.create(
        model="any", prompt=TURN + before, suffix=after, max_tokens=64
    ).choices
    assert (choice.text, choice.finish_reason) == (middle, "stop")


@pytest.mark.parametrize("name", ["tiny", "toy"])
def test_both_routes_give_the_same_middle_streamed_and_whole(request, name):
    server = request.getfixturevalue(name)
    body = {"prompt": "Hello", "suffix": " there", "max_tokens": 20, "seed": 1, "logprobs": 1}
    whole = server.complete(**body).json()
    with server.http.stream("POST", "/v1/fim/completions", json=body | {"stream": True}) as stream:
        *chunks, _ = events_of(stream)
    assert "".join(each["choices"][0]["text"] for each in chunks) == whole["choices"][0]["text"]
    plain = server.complete("Hello", max_tokens=1).json()["usage"]
    assert whole["usage"]["prompt_tokens"] > plain["prompt_tokens"]


def test_the_llama_back_end_fills_in_too(serve, tiny):
    body = {"suffix": " there", "max_tokens": 6, "preset": "exact"}
    found = serve("--backend", "llama").complete(**body).json()["choices"]
    assert found == tiny.complete(**body).json()["choices"]


def test_what_cannot_be_filled_in_is_refused(tiny, toy):
    refusals = (
        tiny.chat(suffix="a"),
        tiny.complete(suffix="a", regex="b"),
        toy.complete(suffix="a", canvas_length=1),
    )
    assert {(each.status_code, each.json()["error"]["param"]) for each in refusals} == {
        (400, "suffix")
    }
    assert tiny.complete(suffix="a" * 5000).json()["error"]["code"] == "context_length_exceeded"


def test_a_thinking_budget_is_logged_as_having_no_effect(tiny):
    body = {"suffix": " there", "max_tokens": 6}
    with_budget = tiny.complete(**body, thinking_budget_tokens=1).json()["choices"]
    assert with_budget == tiny.complete(**body).json()["choices"]
    tiny.wait_for_log("a thinking budget has no effect on an infill")
