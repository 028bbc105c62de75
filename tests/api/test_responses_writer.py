from functools import partial

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Text, Thought
from denoised.errors import EngineLost, QueueFull
from denoised.serving.events import Finish, Part
from tests.api.writing import logprob, reply_of, sent, streamed, whole, writer_for

responses_writer = partial(writer_for, "/v1/responses", input="Hi")
EVENTS = reply_of(
    Thought("Hm"), Text("One"), Text(" two"), ToolCall("f", '{"a": 1}'), Finish("tool_calls")
)
_STREAM = TypeAdapter(list[ResponseStreamEvent])


def events_in(payloads):
    """The SDK's events for a stream from its start, which must be numbered in order."""
    events = _STREAM.validate_python(payloads)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


@pytest.fixture(params=["whole", "stream"])
def response_of(request):
    def write(events, **fields):
        if request.param == "whole":
            return Response.model_validate(whole(responses_writer(**fields), events))
        return events_in(streamed(responses_writer(stream=True, **fields), events))[-1].response

    return write


def test_thinking_text_a_call_and_usage(response_of):
    response = response_of(EVENTS)
    thought, _, call = response.output
    assert (thought.content[0].text, response.output_text) == ("Hm", "One two")
    assert (call.name, call.arguments) == ("f", '{"a": 1}')
    assert {item.status for item in [response, *response.output]} == {"completed"}
    assert response.usage.total_tokens == 15
    assert response.usage.input_tokens_details.cached_tokens == 4


def test_a_reply_that_is_cut_before_any_text_has_an_incomplete_message(response_of):
    response = response_of(reply_of(Finish("length")))
    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [(item.type, item.status) for item in response.output] == [("message", "incomplete")]


def test_logprobs(response_of):
    events = reply_of(Part(0, Text("a"), (logprob("a", -1.0),)), Finish("stop"))
    (entry,) = response_of(events, top_logprobs=1).output[0].content[0].logprobs
    assert (entry.token, entry.logprob, entry.top_logprobs[0].token) == ("a", -1.0, "c")


def test_a_call_gets_its_namespace_back(response_of):
    tools = [{"type": "namespace", "name": name, "tools": [{"name": "f"}]} for name in "xy"]
    events = reply_of(ToolCall("y__f", "{}"), Finish("tool_calls"))
    (call,) = response_of(events, tools=tools).output
    assert (call.namespace, call.name) == ("y", "f")


def test_a_stream_tells_of_each_change():
    events = events_in(streamed(responses_writer(stream=True), EVENTS))
    opened = ["output_item.added", "content_part.added"]
    closed = ["content_part.done", "output_item.done"]
    assert [event.type.removeprefix("response.") for event in events] == [
        *["created", "in_progress"],
        *[*opened, "reasoning_text.delta", "reasoning_text.done", *closed],
        *[*opened, "output_text.delta", "output_text.delta", "output_text.done", *closed],
        *["output_item.added", "function_call_arguments.delta", "function_call_arguments.done"],
        *["output_item.done", "completed"],
    ]
    deltas = [(event.output_index, event.delta) for event in events if hasattr(event, "delta")]
    assert deltas == [(0, "Hm"), (1, "One"), (1, " two"), (2, '{"a": 1}')]


@pytest.mark.parametrize(
    ("error", "code"),
    [(EngineLost("why"), "server_error"), (QueueFull("why"), "rate_limit_exceeded")],
)
def test_a_keep_alive_and_a_failure_in_mid_stream(error, code):
    writer = responses_writer(stream=True)
    payloads = streamed(writer, EVENTS[:4])
    payloads += sent([writer.keep_alive()])
    payloads += sent(writer.failure(error))
    *_, keep_alive, failed, last = events_in(payloads)
    assert (keep_alive.type, keep_alive.response.output_text) == ("response.in_progress", "One")
    assert (failed.response.status, failed.response.error.code) == ("failed", code)
    assert (last.type, last.message) == ("error", "why")
    assert payloads[-1]["error"]["code"] == error.code  # the SDK raises only on this key
