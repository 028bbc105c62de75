"""What agents send beyond plain functions: carried thoughts, deferred tools and custom tools."""

import pytest

from denoised.api.http.bodies import validated
from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Text, Thought
from denoised.errors import InvalidRequest
from denoised.serving.events import Finish
from harness.routes import GENERATING_ROUTES
from harness.server import valid
from tests.api.writing import HI, reply_of, streamed, whole, writer_for

MESSAGES, RESPONSES, CHAT = "/v1/messages", "/v1/responses", "/v1/chat/completions"
THINKING = reply_of(Thought("Hm, "), Thought("é."), Text("Yes"), Finish("stop"))
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


def request_for(path, **fields):
    return validated(GENERATING_ROUTES[path].body, fields).to_request()


def chat_for(path, **fields):
    return request_for(path, **fields).prompts.chat


def names(tools):
    return [tool["name"] for tool in tools]


def function(name, **fields):
    return {"type": "function", "name": name} | fields


@pytest.mark.parametrize("stream", [False, True])
def test_an_omitted_thought_comes_back_in_its_signature(stream):
    writer = writer_for(MESSAGES, messages=HI, thinking={"type": "adaptive", "display": "omitted"})
    if stream:
        deltas = [frame.get("delta", {}) for frame in streamed(writer, THINKING)]
        (signature,) = [delta["signature"] for delta in deltas if "signature" in delta]
    else:
        signature = whole(writer, THINKING)["content"][0]["signature"]
    turn = {"role": "assistant", "content": [{"type": "thinking", "thinking": ""}]}

    def thought_with(signature):
        turn["content"][0]["signature"] = signature
        return chat_for(MESSAGES, messages=[*HI, turn, *HI]).messages[1].get("reasoning_content")

    assert thought_with(signature) == "Hm, é."
    assert thought_with("from another provider") is None
    with pytest.raises(InvalidRequest, match=r"messages\[1\].content\[0\].signature"):
        thought_with(signature[:-3])


def test_a_thought_comes_back_in_encrypted_content():
    writer = writer_for(RESPONSES, input="Hi", include=["reasoning.encrypted_content"])
    carried = whole(writer, THINKING)["output"][0]["encrypted_content"]
    items = [*HI, {"type": "reasoning", "summary": [], "encrypted_content": carried}, *HI]
    assert chat_for(RESPONSES, input=items).messages[1]["reasoning_content"] == "Hm, é."


def test_a_deferred_tool_is_defined_where_it_is_found():
    search = {"name": "search"}
    notebook = {"name": "notebook", "description": "Edits cells.", "defer_loading": True}
    call = {"type": "tool_use", "id": "1", "name": "search"}
    reference = {"type": "tool_reference", "tool_name": "notebook"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [reference, reference]}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    before = chat_for(MESSAGES, messages=HI, tools=[search])
    request = request_for(MESSAGES, messages=HI + turns, tools=[notebook, search])
    after = request.prompts.chat
    assert (after.tools, after.messages[:1]) == (before.tools, before.messages)
    assert after.messages[-1]["content"].count("Edits cells.") == 1
    assert names(after.later_tools) == ["notebook"]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": []},
        {"tools": [{"name": "other"}, {"type": "tool_search_tool_regex", "name": "hosted"}]},
        {"tools": [{"name": "other"}], "tool_choice": {"type": "tool", "name": "late"}},
    ],
)
def test_a_deferred_tool_that_nothing_could_find_is_shown(fields):
    tools = [*fields["tools"], {"name": "late", "defer_loading": True}]
    assert "late" in names(chat_for(MESSAGES, messages=HI, **fields | {"tools": tools}).tools)


def test_a_custom_tool_is_a_function_of_one_string():
    (tool,) = chat_for(RESPONSES, input="Hi", tools=[PATCH]).tools
    assert list(tool["parameters"]["properties"]) == ["input"]
    assert "start: /.+/" in tool["description"]
    events = reply_of(ToolCall("apply_patch", '{"input":"+ a\\n"}'), Finish("tool_calls"))
    frames = streamed(writer_for(RESPONSES, input="Hi", tools=[PATCH]), events)
    (call,) = valid(frames[-1])["response"]["output"]
    assert (call["type"], call["input"]) == ("custom_tool_call", "+ a\n")
    assert [valid(frame)["type"] for frame in frames[3:5]] == [
        "response.custom_tool_call_input.delta",
        "response.custom_tool_call_input.done",
    ]
    output = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
    _, asked, result = chat_for(RESPONSES, input=[*HI, call, output], tools=[PATCH]).messages
    assert asked["tool_calls"][0]["function"]["arguments"] == {"input": "+ a\n"}
    assert (result["content"], result["tool_call_id"]) == ("Done", call["call_id"])


def test_additional_tools_join_the_others_unless_the_conversation_has_begun():
    group = {"type": "namespace", "name": "functions", "tools": [PATCH, function("wait")]}
    added = {"type": "additional_tools", "role": "developer", "tools": [group]}
    first = chat_for(RESPONSES, input=[added, *HI])
    assert (names(first.tools), first.messages) == (["apply_patch", "wait"], HI)
    late = chat_for(RESPONSES, input=[*HI, added], tools=[function("run")])
    assert names(late.tools) == ["run"]
    assert '"name": "wait"' in late.messages[-1]["content"]


def test_a_clients_tool_search_is_called_and_its_tools_are_defined():
    events = reply_of(ToolCall("tool_search", '{"query":"tide"}'), Finish("tool_calls"))
    (call,) = valid(whole(writer_for(RESPONSES, input="Hi", tools=[SEARCH]), events))["output"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "tide"})
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [function("tide")]}
    chat = chat_for(RESPONSES, input=[*HI, call, found], tools=[SEARCH])
    assert (names(chat.tools), names(chat.later_tools)) == (["tool_search"], ["tide"])
    assert '"name": "tide"' in chat.messages[-1]["content"]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_tools(mode):
    flat = [function(name) for name in "abc"]
    nested = [{"type": "function", "function": {"name": name}} for name in "abc"]
    choice = {"type": "allowed_tools"}
    for request in (
        request_for(
            RESPONSES,
            input="Hi",
            tools=flat,
            tool_choice=choice | {"mode": mode, "tools": flat[1:]},
        ),
        request_for(
            CHAT,
            messages=HI,
            tools=nested,
            tool_choice=choice | {"allowed_tools": {"mode": mode, "tools": nested[1:]}},
        ),
    ):
        assert names(request.prompts.chat.tools) == ["b", "c"]
        assert request.prompts.chat.must_call == (("b", "c") if mode == "required" else ())


def test_instant_and_between_tools_turn_thinking_off():
    for chat in (
        chat_for(CHAT, messages=HI, reasoning_effort="instant"),
        chat_for(MESSAGES, messages=HI, thinking={"type": "between_tools"}),
    ):
        assert chat.variables == {"enable_thinking": False}
