"""Continued messages, and calls on a model that has no syntax for them."""

import json

import pytest

from harness.cases import CASES, ask

PARAMETERS = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}
    for name in ("go", "stay")
]
QUESTION = {"role": "user", "content": "What is the capital of France?"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "stay"}}])
def test_a_forced_call_works_on_a_model_with_no_tool_syntax(starter, stream, choice):
    request = {"messages": [QUESTION], "tools": TOOLS, "tool_choice": choice, "stop": '"'}
    reply, _ = ask(starter.sdk, request, stream=stream)
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content or None) == ("tool_calls", None)
    assert call.function.name in (["go", "stay"] if choice == "required" else ["stay"])
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")
    cut, _ = ask(starter.sdk, request | {"max_tokens": 3}, stream=stream)
    assert (cut.finish_reason, cut.message.content or None, cut.message.tool_calls) == (
        "length",
        None,
        None,
    )


def test_such_a_model_is_shown_a_tool_only_if_it_must_call_it(tiny):
    body = {"messages": [QUESTION], "tools": TOOLS[:1], "tool_choice": "required"}
    assert json.dumps(PARAMETERS) in tiny.http.post("/apply-template", json=body).json()["prompt"]
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    offered, plain = (tiny.chat(max_tokens=4, seed=1, tools=tools).json() for tools in (strict, []))
    assert offered["choices"] == plain["choices"]
    assert tiny.log.count("tools are left out") == 1


def test_a_masked_model_continues_a_message(starter):
    begun = {"role": "assistant", "content": "The capital of France is"}
    reply = starter.chat(messages=[QUESTION, begun], continue_final_message=True).json()
    assert reply["choices"][0]["message"]["content"].startswith(" Paris")


def test_a_thought_is_continued_as_a_thought(toy):
    request, begun = (
        CASES["thinking"]["request"],
        {"role": "assistant", "reasoning_content": "Three f"},
    )
    fields = request | {"messages": [*request["messages"], begun], "continue_final_message": True}
    message = toy.chat(**fields, max_tokens=2, seed=1).json()["choices"][0]["message"]
    assert message["reasoning_content"] and not message["content"]


def test_a_begun_answer_cannot_be_held_to_a_schema(tiny):
    messages = [QUESTION, {"role": "assistant", "content": "{"}]
    reply = tiny.chat(messages=messages, continue_final_message=True, regex="a")
    assert reply.json()["error"]["param"] == "regex"
