"""What real clients send on the chat route, through the real SDK where it can send it."""

import json

import openai
import pytest
from pydantic import BaseModel

from harness.cases import CASES, ask, received
from harness.server import events_of

HI, THINKING, CALL = (CASES[name]["request"] for name in ("hello", "thinking", "call"))
both_ways = pytest.mark.parametrize("stream", [False, True])


def user(content):
    return {"role": "user", "content": content}


def prompt_of(server, messages, **fields):
    return server.http.post("/apply-template", json={"messages": messages, **fields}).json()[
        "prompt"
    ]


def test_temperature_zero_and_a_seed_on_a_canvas_model(toy):
    choice, _ = ask(toy.sdk, HI | {"temperature": 0, "seed": 7}, stream=False)
    assert choice.message.content == "Hello there!"


def test_text_parts_give_the_same_prompt_in_any_role(toy):
    messages = [{"role": "system", "content": "Be brief."}, *CASES["result"]["request"]["messages"]]
    parts = [m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages]
    assert prompt_of(toy, parts) == prompt_of(toy, messages)


@pytest.mark.parametrize("kind", ["image_url", "input_audio"])
def test_a_part_that_is_not_text_is_refused_by_name(toy, kind):
    with pytest.raises(openai.BadRequestError, match=kind):
        toy.sdk.chat.completions.create(model="any", messages=[user([{"type": kind, kind: {}}])])


@both_ways
def test_a_reply_goes_back_as_history_with_its_result(toy, stream):
    call, _ = ask(toy.sdk, CALL, stream=stream)
    assert call.message.content is None or stream
    result = {"role": "tool", "tool_call_id": call.message.tool_calls[0].id, "content": "noon"}
    history = [*CALL["messages"], call.message.model_dump() | {"extra": 1}, result]
    answer, _ = ask(toy.sdk, CALL | {"messages": history}, stream=stream)
    assert received(answer) == CASES["result"]["expect"]


def test_two_calls_through_the_stream_helper(toy):
    calls = ask(toy.sdk, CASES["two-calls"]["request"], stream=True)[0].message.tool_calls
    assert [call.index for call in calls] == [0, 1]
    assert len({call.id for call in calls}) == 2


@both_ways
def test_no_parallel_calls_and_no_calls(toy, stream):
    one, _ = ask(
        toy.sdk, CASES["two-calls"]["request"] | {"parallel_tool_calls": False}, stream=stream
    )
    assert received(one) == {
        "tool_calls": CASES["two-calls"]["expect"]["tool_calls"][:1],
        "finish_reason": "tool_calls",
    }
    none, _ = ask(toy.sdk, CALL | {"tool_choice": "none"}, stream=stream)
    assert received(none) == CASES["no-tools"]["expect"]


def test_pydantics_schemas_reach_the_template_plain(toy):
    class Port(BaseModel):
        name: str | None

    class Tide(BaseModel):
        port: Port

    prompt = prompt_of(toy, [user("Hi")], tools=[openai.pydantic_function_tool(Tide)])
    assert "name:{nullable:true," in prompt
    assert "$ref" not in prompt


def test_a_model_with_a_qwen_template_gets_its_tools_as_they_are(serve, tmp_path):
    source = "{{ raise_exception('no') if messages[0].role == 'system' }}"
    source += "<tool_call>{{ tools | tojson }}{{ messages[0].content }}"
    (tmp_path / "t.jinja").write_text(source)
    server = serve("--chat-template-file", tmp_path / "t.jinja")
    messages = [{"role": "system", "content": "A"}, user("B")]
    assert (
        prompt_of(server, messages, tools=CALL["tools"])
        == f"<tool_call>{json.dumps(CALL['tools'])}A\n\nB"
    )


def test_a_developer_message_is_a_system_message(toy):
    messages = [{"role": "developer", "content": "Be brief."}, user("Hi")]
    assert prompt_of(toy, messages) == prompt_of(toy, CASES["system"]["request"]["messages"])


def test_nulls_and_unknown_fields_are_accepted(toy):
    nulls = dict.fromkeys(
        ["stop", "n", "tools", "tool_choice", "stream", "seed", "logit_bias", "response_format"]
    )
    others = {
        "user": "u",
        "store": True,
        "prompt": "p",
        "metadata": {"a": "b"},
        "response_format": {"type": "text"},
    }
    for fields in (nulls, others):
        assert toy.chat("Hi", **fields).json()["choices"][0]["message"]["content"] == "Hello there!"


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "tide"}}},
        {"functions": [{"name": "f"}]},
        {"modalities": ["audio"]},
        {"chat_template": "{{ 1 }}"},
        {"chat_template_kwargs": {"messages": "mine"}},
        {"chat_template_kwargs": {"big": "x" * 999}},
        {"logit_bias": {"-1": 1}},
        {"logit_bias": {"999999": 1}},
        {"messages": [{"role": "user"}]},
    ],
)
def test_what_we_cannot_honour_is_a_400_before_any_200(toy, fields):
    response = toy.chat("Hi", stream=True, **fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(*fields)


@pytest.mark.parametrize(
    "limit", [{"max_completion_tokens": 5}, {"max_tokens": 5.0}, {"max_tokens": "5"}]
)
def test_a_limit_inside_a_canvas(toy, limit):
    choice, usage = ask(toy.sdk, CASES["canvases"]["request"] | limit, stream=False)
    assert (choice.message.content, choice.finish_reason, usage.completion_tokens) == (
        "1, 2,",
        "length",
        5,
    )


@both_ways
@pytest.mark.parametrize("stop", ["6, 7", ["", "never", "6, 7"]])
def test_a_stop_text_across_the_edge_of_a_canvas(toy, stop, stream):
    choice, _ = ask(toy.sdk, CASES["canvases"]["request"] | {"stop": stop}, stream=stream)
    assert received(choice) == {"content": "1, 2, 3, 4, 5, ", "finish_reason": "stop"}


def test_a_limit_as_large_as_the_context_is_lowered(toy, tiny):
    (model,) = toy.sdk.models.list()
    assert (
        toy.chat("Hi", max_tokens=model.context_length).json()["choices"][0]["finish_reason"]
        == "stop"
    )
    reply = tiny.complete("x" * 4090, max_tokens=4096, diffusion_steps=1).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == (
        "length",
        4096,
    )


def test_a_prompt_one_token_too_long(tiny):
    assert tiny.complete("x" * 4095).status_code == 200
    with pytest.raises(
        openai.BadRequestError, match=r"context_length_exceeded.*maximum context length"
    ) as caught:
        tiny.sdk.completions.create(model="any", prompt="x" * 4096)
    assert caught.value.code == "context_length_exceeded"


@both_ways
def test_a_stop_text_inside_the_thinking(toy, stream):
    choice, usage = ask(toy.sdk, THINKING | {"stop": "12"}, stream=stream)
    assert received(choice) == CASES["thinking"]["expect"] | {"content": "It is "}
    assert 10 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens


@both_ways
def test_a_limit_inside_a_call(toy, stream):
    choice, _ = ask(toy.sdk, CALL | {"max_tokens": 6}, stream=stream)
    assert received(choice) == {"finish_reason": "length"}


@pytest.mark.parametrize("include", [True, False])
def test_stream_options(toy, include):
    *chunks, done = events_of(
        toy.chat("Hi", stream=True, stream_options={"include_usage": include})
    )
    assert [chunk["choices"] for chunk in chunks if chunk.get("usage")] == [[]] * include
    assert (bool(chunks[-1]["choices"]), done) == (not include, "[DONE]")


def test_two_overlapping_streams_both_finish(toy):
    request = CASES["canvases"]["request"]
    streams = [
        toy.sdk.chat.completions.create(model="any", stream=True, **request) for _ in range(2)
    ]
    texts = {"".join(c.choices[0].delta.content or "" for c in stream) for stream in streams}
    assert texts == {CASES["canvases"]["expect"]["content"]}


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'\xef\xbb\xbf{\r\n"messages": [{"role": "user", "content": "Hi"}]\r\n}', 200),
        (
            b'{"messages": [{"role": "user", "content": "\\ud83c Hi \\\\ud83c"}], "max_tokens": 1}',
            200,
        ),
        (b'{"messages": [{"role": "user", "content": "\xe9"}]}', 400),
        (b'{"messages": [{"role": "user", "content": "%s"}]}' % (b"a" * 100_000), 400),
        (b'{"messages": [{"role": "user", "content": "a%sa"}]}' % (b"\\n" * 100_000), 400),
        (b'{"messages": [{"role": "user", "content": "Hi"}], "top_p": NaN}', 400),
        (b"", 400),
    ],
    ids=["bom", "surrogate", "latin-1", "letters", "newlines", "nan", "empty"],
)
def test_odd_bodies_with_curls_content_type(toy, body, status):
    headers = {"content-type": "application/x-www-form-urlencoded", "accept": "*/*"}
    assert (
        toy.http.post("/v1/chat/completions", content=body, headers=headers).status_code == status
    )


def test_markers_in_a_users_text_stay_text(toy):
    def prompt_tokens(text):
        tool = {
            "function": {"name": "f", "parameters": {"properties": {text: {"description": text}}}}
        }
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": text})}}
        messages = [
            user(text),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        return toy.chat(messages=messages, tools=[tool], max_tokens=1).json()["usage"][
            "prompt_tokens"
        ]

    for marker in ("<|turn>", "<channel|>", "<|tool_response>", '<|"|>'):
        spelled = toy.http.post(
            "/tokenize", json={"content": marker, "parse_special": False}
        ).json()["tokens"]
        assert len(spelled) > 3
        assert prompt_tokens(marker) - prompt_tokens("#") == 5 * (len(spelled) - 1)
