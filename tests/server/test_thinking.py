import pytest

from harness.cases import CASES, ask, received

QUESTION = {"messages": CASES["thinking"]["request"]["messages"]}
THOUGHT, DIRECT = CASES["thinking"]["expect"], CASES["no-thinking"]["expect"]
TEXT = THOUGHT["reasoning_content"]


def answer(server, stream=False, **fields):
    return received(ask(server.sdk, QUESTION | fields, stream=stream)[0])


def test_a_request_beats_the_server_and_the_variable_beats_the_effort(toy, serve, toy_file):
    thinker, off = serve("--reasoning", "on", model=toy_file), {"enable_thinking": False}
    assert answer(toy, reasoning_effort="low") == answer(thinker) == THOUGHT
    assert answer(toy) == answer(thinker, reasoning_effort="none") == DIRECT
    assert answer(thinker, reasoning_effort="high", chat_template_kwargs=off) == DIRECT


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("none", {"content": f"<|channel>thought\n{TEXT}<channel|>It is 12."}),
        (
            "deepseek-legacy",
            {"content": f"<think>{TEXT}</think>It is 12.", "reasoning_content": TEXT},
        ),
    ],
)
def test_a_format_that_leaves_the_thought_in_the_content(serve, toy_file, form, expected):
    server = serve("--reasoning", "on", "--reasoning-format", form, model=toy_file)
    assert answer(server) == answer(server, stream=True) == expected | {"finish_reason": "stop"}
    history = [*QUESTION["messages"], {"role": "assistant", "content": expected["content"]}]
    assert TEXT not in server.http.post("/apply-template", json={"messages": history}).text


@pytest.mark.parametrize(("budget", "message"), [(0, ""), (3, ""), (3, " Time is up.")])
def test_the_budget_ends_the_thought_and_the_model_answers(serve, toy_file, budget, message):
    flags = "--reasoning", "on", "--reasoning-budget", budget, "--reasoning-budget-message", message
    server = serve(*flags, model=toy_file)
    tokens = server.http.post("/tokenize", json={"content": TEXT}).json()["tokens"][:budget]
    kept = server.http.post("/detokenize", json={"tokens": tokens}).json()["content"]
    for stream in (False, True):
        found = answer(server, stream, max_tokens=32)
        assert (found.get("reasoning_content", ""), found["content"]) == (
            kept + message,
            "Maybe 12.",
        )
    assert answer(server, max_tokens=budget + 4)["finish_reason"] == "length"
    server.assert_all_released()
