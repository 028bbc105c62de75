from functools import partial

import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Text, Thought
from denoised.errors import ContextLengthExceeded, Draining, EngineLost, QueueFull
from denoised.serving.events import Finish
from tests.api.writing import HI, reply_of, sent, streamed, whole, writer_for

messages_writer = partial(writer_for, "/v1/messages", messages=HI)
EVENTS = reply_of(
    Thought("Hm"), Text("One"), Text(" two"), ToolCall("f", '{"a": 1}'), Finish("tool_calls")
)
_STREAM = TypeAdapter(list[RawMessageStreamEvent])


def stream_of(events, **fields):
    return _STREAM.validate_python(streamed(messages_writer(stream=True, **fields), events))


def test_a_whole_message():
    message = Message.model_validate(whole(messages_writer(), EVENTS))
    thought, text, call = message.content
    assert (thought.thinking, text.text, call.name, call.input) == ("Hm", "One two", "f", {"a": 1})
    assert thought.signature
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (6, 4, 5)


def test_a_stream_opens_and_closes_each_block():
    start, *blocks, delta, stop = stream_of(EVENTS)
    assert (start.message.content, start.message.usage.input_tokens) == ([], 6)
    assert [(event.index, event.type.removeprefix("content_block_")) for event in blocks] == [
        *[(0, "start"), (0, "delta"), (0, "delta"), (0, "stop")],
        *[(1, "start"), (1, "delta"), (1, "delta"), (1, "stop")],
        *[(2, "start"), (2, "delta"), (2, "stop")],
    ]
    deltas = [event.delta for event in blocks if event.type == "content_block_delta"]
    thought, signature, one, two, call = deltas
    assert (thought.thinking, one.text + two.text) == ("Hm", "One two")
    assert (signature.type, call.partial_json) == ("signature_delta", '{"a": 1}')
    assert (delta.usage.output_tokens, stop.type) == (5, "message_stop")


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (Finish("stop"), "end_turn"),
        (Finish("stop", "END"), "stop_sequence"),
        (Finish("length"), "max_tokens"),
        (Finish("tool_calls"), "tool_use"),
    ],
)
def test_the_reason_to_stop(finish, reason):
    message = Message.model_validate(whole(messages_writer(), reply_of(finish)))
    for ending in (message, stream_of(reply_of(finish))[-2].delta):
        assert (ending.stop_reason, ending.stop_sequence) == (reason, finish.stop)


def test_an_omitted_thought_has_a_block_and_no_text():
    thinking = {"type": "enabled", "display": "omitted"}
    message = Message.model_validate(whole(messages_writer(thinking=thinking), EVENTS))
    assert (message.content[0].type, message.content[0].thinking) == ("thinking", "")
    _, start, signature, stop, *_ = stream_of(EVENTS, thinking=thinking)
    assert start.content_block.thinking == ""
    assert (signature.delta.type, stop.type) == ("signature_delta", "content_block_stop")


def test_a_keep_alive_is_a_ping():
    assert sent([messages_writer(stream=True).keep_alive()]) == [{"type": "ping"}]


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (EngineLost("why"), "api_error", "why"),
        (Draining("why"), "overloaded_error", "why"),
        (QueueFull("why", detail="more"), "rate_limit_error", "why: more"),
        (ContextLengthExceeded("why"), "invalid_request_error", "prompt is too long: why"),
    ],
)
def test_a_failure_in_mid_stream(error, kind, message):
    writer = messages_writer(stream=True)
    streamed(writer, EVENTS[:4])
    (payload,) = sent(writer.failure(error))
    found = ErrorResponse.model_validate(payload).error
    assert (found.type, found.message) == (kind, message)
