"""No text of a conversation is lost, and no part of its history ends it."""

import base64
from typing import get_args

import pytest
from anthropic.types.beta import BetaContentBlockParam
from typing_extensions import get_type_hints, is_typeddict

from denoised.api.http.bodies import validated
from denoised.errors import InvalidRequest
from harness.routes import GENERATING_ROUTES

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BILLING = "x-anthropic-billing-header: cc_version=2.1.3; cch=ab;"
NOTE = "[An image was here, which this model cannot read.]"
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
}


def user(content):
    return {"role": "user", "content": content}


def said(content):
    return {"role": "assistant", "content": content}


def texts(route, *messages, **fields):
    """The texts of the chat that a body stands for."""
    body = {"input" if route == RESPONSES else "messages": list(messages), **fields}
    (chat,) = validated(GENERATING_ROUTES[route].body, body).to_request().prompts.sources
    return [message["content"] for message in chat.messages]


def call_and_result(route, content, **fields):
    if route == RESPONSES:
        return [
            {"type": "function_call", "call_id": "1", "name": "f"},
            {"type": "function_call_output", "call_id": "1", "output": content},
        ]
    if route == MESSAGES:
        result = {"type": "tool_result", "tool_use_id": "1", "content": content, **fields}
        return [said([{"type": "tool_use", "id": "1", "name": "f"}]), user([result])]
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    return [call, {"role": "tool", "tool_call_id": "1", "content": content}]


@pytest.mark.parametrize("route", IMAGES)
@pytest.mark.parametrize(
    ("system", "kept"),
    [
        (f"{BILLING}\nRule 1.\nRule 2.", ["Rule 1.\nRule 2."]),
        (f"{BILLING}\r\nRule.", ["Rule."]),
        (f"{BILLING}Rule.", ["Rule."]),
        ("x-anthropic-billing-header: a=1; b=2\nRule.", ["Rule."]),
        ([{"type": "text", "text": text} for text in ("Rule.", BILLING)], ["Rule."]),
        (BILLING, []),
        (f"Never write\n{BILLING}", [f"Never write\n{BILLING}"]),
    ],
)
def test_only_the_billing_line_goes(route, system, kept):
    if route == MESSAGES:
        assert texts(route, user(BILLING), system=system) == [*kept, BILLING]
    else:
        assert texts(route, {"role": "system", "content": system}, user(BILLING)) == [
            *kept,
            BILLING,
        ]
    if route == RESPONSES and isinstance(system, str):
        assert texts(route, user("Hi"), instructions=system) == [*kept, "Hi"]


@pytest.mark.parametrize("route", IMAGES)
def test_an_image_is_refused_only_in_the_newest_user_message(route):
    parts = [{"type": "text", "text": "Look."}, IMAGES[route]]
    assert texts(route, user("Hi"), *call_and_result(route, parts))[-1] == f"Look.\n{NOTE}"
    for later in ([said("No."), user("Why?")], [user("Why?")], call_and_result(route, "x")):
        assert texts(route, user(parts), *later)[0] == f"Look.\n{NOTE}"
    for later in ([], [{"role": "system", "content": "Mind."}], [said("It is")]):
        with pytest.raises(InvalidRequest, match=r"\[0\].content.*reads text only"):
            texts(route, user(parts), *later)


def test_so_are_a_messages_images():
    with_image = user("Look.") | {"images": ["AAAA"]}
    assert texts(CHAT, with_image, said("No."), user("Why?"))[0] == f"Look.\n{NOTE}"
    with pytest.raises(InvalidRequest, match=r"messages\[0\].images"):
        texts(CHAT, with_image)


def test_a_file_that_an_agent_puts_beside_a_result_is_a_note():
    call, result = call_and_result(MESSAGES, "Read.")
    result["content"].append({"type": "document", "source": {"type": "base64", "data": "AAAA"}})
    assert texts(MESSAGES, user("Hi"), call, result)[-1].startswith("[A file was here")


def test_what_anthropics_own_tools_left_in_a_history_is_a_note():
    kinds = [
        get_args(get_type_hints(block)["type"])[0]
        for block in get_args(BetaContentBlockParam)
        if is_typeddict(block)
    ]
    hosted = [kind for kind in kinds if kind.startswith(("server_", "mcp_")) or "_tool_res" in kind]
    found = texts(MESSAGES, user("Hi"), said([{"type": kind} for kind in hosted]), user("So?"))
    assert found[1].count("cannot read") == len(hosted) > 6


TEXT_FILE = {
    "filename": "a.txt",
    "file_data": f"data:text/plain;base64,{base64.b64encode('é'.encode()).decode()}",
}
PARTS = [{"type": "text", "text": "é"}]


@pytest.mark.parametrize(
    ("route", "part", "text"),
    [
        (
            MESSAGES,
            {"type": "document", "title": "T", "source": {"type": "text", "data": "é"}},
            "T\né",
        ),
        (MESSAGES, {"type": "document", "source": {"type": "content", "content": PARTS}}, "é"),
        (
            MESSAGES,
            {"type": "search_result", "title": "T", "source": "S", "content": PARTS},
            "T\nS\né",
        ),
        (MESSAGES, {"type": "tool_reference", "tool_name": "f"}, "The tool f is available."),
        (CHAT, {"type": "file", "file": TEXT_FILE}, "a.txt\né"),
        (RESPONSES, {"type": "input_file", **TEXT_FILE}, "a.txt\né"),
    ],
)
def test_text_in_any_wrapping_is_read(route, part, text):
    assert texts(route, user([part])) == [text]
    assert texts(route, user("Hi"), *call_and_result(route, [part]))[-1] == text


def test_an_earlier_refusal_is_the_assistants_text():
    assert texts(CHAT, user("Hi"), said(None) | {"refusal": "No."}, user("Why?"))[1] == "No."


@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "failed"}])
def test_a_failed_result_says_so(failure):
    history = call_and_result(MESSAGES, "No file.", **failure)
    assert texts(MESSAGES, user("Hi"), *history)[-1] == "Error: No file."


@pytest.mark.parametrize(
    ("route", "hosted", "function"),
    [
        (MESSAGES, {"type": "web_search_20250305", "name": "web_search"}, {"name": "f"}),
        (RESPONSES, {"type": "web_search"}, {"type": "function", "name": "f"}),
    ],
)
def test_hosted_tools_are_left_out_unless_none_would_remain(route, hosted, function):
    assert texts(route, user("Hi"), tools=[hosted, function]) == ["Hi"]
    with pytest.raises(InvalidRequest, match=r"tools: .*web_search"):
        texts(route, user("Hi"), tools=[hosted])


def test_a_system_message_is_cleared_by_the_next_user_message():
    def reminder(*parts):
        return {"role": "system", "content": list(parts), "clear_at": "next_user_message"}

    text = {"type": "text", "text": "Be brief."}
    removal = {"type": "tool_removal", "tool": {"name": "f"}}
    assert texts(MESSAGES, user("a"), reminder(text)) == ["a", "Be brief."]
    assert texts(MESSAGES, user("a"), reminder(text), said("b"), user("c")) == ["a", "b", "c"]
    later = texts(MESSAGES, user("a"), reminder(text, removal), user("c"))
    assert later == ["a", "The tool f is no longer available.", "c"]
    with pytest.raises(InvalidRequest, match=r"messages\[0\]\.clear_at"):
        texts(MESSAGES, user("a") | {"clear_at": "next_user_message"})


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}, {"content": []}])
def test_a_system_message_may_have_only_an_effort(content):
    effort = {"role": "system", "output_config": {"effort": "high"}, **content}
    assert texts(MESSAGES, user("a"), said("b"), effort, user("c")) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("message", "param"),
    [
        ({"role": "system", "output_config": {}}, "content"),
        (user("b") | {"output_config": {"effort": "high"}}, "output_config"),
        ({"role": "system", "output_config": {"format": {"schema": {}}}}, "output_config.format"),
    ],
)
def test_a_misplaced_output_config_is_refused_by_name(message, param):
    with pytest.raises(InvalidRequest) as caught:
        texts(MESSAGES, user("a"), message)
    assert caught.value.param == f"messages[1].{param}"
