"""The Messages API, through Anthropic's SDK."""

import json
import re

import anthropic
import pytest

from harness.cases import CASES
from harness.server import SLOWEST

TIDE = CASES["call"]["request"]["tools"][0]["function"]
TOOLS = [{"name": "tide", "description": TIDE["description"], "input_schema": TIDE["parameters"]}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def connect(server, key="none"):
    return anthropic.Anthropic(
        base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def sdk(toy):
    with connect(toy) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, sdk):
    def message(*turns, **fields):
        roles = ["user", "assistant"] * len(turns)
        messages = [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]
        fields = {"model": "any", "max_tokens": 200, "messages": messages} | fields
        fields["extra_body"] = {"seed": 1}
        if request.param == "whole":
            return sdk.messages.create(**fields)
        with sdk.messages.stream(**fields) as stream:
            text, final = "".join(stream.text_stream), stream.get_final_message()
        assert text == "".join(block.text for block in final.content if block.type == "text")
        return final

    return message


def blocks(message):
    keys = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [getattr(block, keys[block.type]) for block in message.content]


def test_what_agents_send_beside_their_text_is_accepted(ask):
    system = ["x-anthropic-billing-header: cch=1;", "Be brief."]
    reply = ask(
        [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}],
        system=[{"type": "text", "text": each} for each in system],
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        tool_choice={"type": "none"},
        metadata={"user_id": "u"},
        extra_headers={"anthropic-beta": "anything"},
        extra_query={"beta": "true"},
    )
    assert (blocks(reply), reply.stop_reason, reply.stop_sequence) == (["Yo."], "end_turn", None)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [{"port": "Brest"}, "High tide is at noon."]),
        ({"thinking": THINKING}, ["Ask.", {"port": "Brest"}]),
    ],
)
def test_a_tool_loop(ask, fields, expected):
    asked = ask("Tide in Brest?", tools=TOOLS, **fields)
    assert asked.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": asked.content[-1].id, "content": "noon"}
    answer = ask("Tide in Brest?", asked.content, [result], tools=TOOLS, **fields)
    assert (blocks(asked) + blocks(answer))[:2] == expected
    assert blocks(answer)[-1].endswith("t noon.") and answer.stop_reason == "end_turn"


def test_the_tool_runner_falls_back_from_stored_threads(sdk):
    @anthropic.beta_tool(input_schema=TIDE["parameters"])
    def tide(port):
        return "noon"

    messages = [{"role": "user", "content": "Tide in Brest?"}]
    runner = sdk.beta.messages.tool_runner(
        model="any", max_tokens=64, messages=messages, tools=[tide]
    )
    assert blocks(runner.until_done()) == ["High tide is at noon."]


@pytest.mark.parametrize(
    ("question", "choice", "kinds"),
    [
        ("Tide in Cork and Hull?", {"type": "auto"}, ["tool_use"] * 2),
        (
            "Tide in Cork and Hull?",
            {"type": "any", "disable_parallel_tool_use": True},
            ["tool_use"],
        ),
        ("Tide in Cork and Hull?", {"type": "tool", "name": "tide"}, ["tool_use"]),
        ("Tide in Brest?", {"type": "none"}, ["text"]),
    ],
)
def test_tool_choice(ask, question, choice, kinds):
    reply = ask(question, tools=TOOLS, tool_choice=choice)
    assert [block.type for block in reply.content] == kinds


def test_the_stop_sequence_that_matched_and_the_limit(ask):
    reply = ask("Count to twelve.", stop_sequences=["9", ", 4"])
    assert (blocks(reply), reply.stop_reason, reply.stop_sequence) == (
        ["1, 2, 3"],
        "stop_sequence",
        ", 4",
    )
    reply = ask("Count to twelve.", max_tokens=4)
    assert (blocks(reply), reply.stop_reason, reply.usage.output_tokens) == (
        ["1, 2"],
        "max_tokens",
        4,
    )


def test_a_last_assistant_message_is_continued(ask):
    assert blocks(ask("Count to twelve.", "1, 2, 3, 4, 5, 6")) == [", 7, 8, 9, 10, 11, 12."]


def test_each_request_has_its_own_thinking_budget(ask):
    whole, cut, hidden = (
        ask("What is 3 times 4?", thinking=THINKING | each)
        for each in ({}, {"budget_tokens": 5}, {"display": "omitted"})
    )
    assert blocks(whole) == ["Three fours make 12, I think.", "It is 12."]
    assert (blocks(cut)[0], blocks(hidden)) == ("Three fou", ["", "It is 12."])


def test_counted_and_cached_tokens_add_up(ask, sdk):
    fields = {
        "model": "any",
        "messages": [{"role": "user", "content": "Tide in Brest?"}],
        "tools": TOOLS,
    }
    ask(**fields)
    usage, counted = ask(**fields).usage, sdk.messages.count_tokens(**fields).input_tokens
    assert usage.input_tokens < 16 <= usage.cache_read_input_tokens == counted - usage.input_tokens


def test_the_answer_can_be_held_to_a_schema(ask):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    reply = ask("Hi", output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(blocks(reply)[-1]).keys() == {"ok"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([{"type": "image", "source": {}}], r"messages\[0\].content\[0\].type.*image"),
        ([{"type": "text"}], r"messages\[0\].content\[0\].text"),
        ("x" * 20_000, "^prompt is too long"),
    ],
    ids=["image", "no text", "too long"],
)
def test_a_refusal_has_anthropics_shape(ask, content, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(content)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert re.search(words, body["error"]["message"]) and caught.value.request_id


def test_a_wrong_key_and_a_failure_after_the_200_have_it_too(serve):
    server, fields = (
        serve("--api-key", "k"),
        {"model": "any", "messages": [{"role": "user", "content": "Hi"}]},
    )
    with connect(server, "x") as sdk, pytest.raises(anthropic.AuthenticationError) as caught:
        sdk.messages.count_tokens(**fields)
    assert caught.value.body["type"] == "error"
    slow = SLOWEST | {"request_timeout": 1}
    with (
        connect(server, "k") as sdk,
        pytest.raises(anthropic.APIStatusError, match="timeout_error"),
    ):
        list(sdk.messages.create(**fields, max_tokens=1500, stream=True, extra_body=slow))
