from functools import partial

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Text, Thought
from denoised.errors import EngineLost
from denoised.serving.events import Finish, Part, PreviewUpdate, Snapshot, Span
from tests.api.writing import HI, MODEL, logprob, reply_of, sent, streamed, whole, writer_for

chat_writer = partial(writer_for, "/v1/chat/completions", messages=HI)
EVENTS = reply_of(
    Thought("Hm"),
    Text("One\u2028"),
    Text("two"),
    ToolCall("f", '{"a": 1}'),
    ToolCall("g", "{}"),
    Finish("tool_calls"),
)


def chunks_of(payloads):
    return [ChatCompletionChunk.model_validate(payload) for payload in payloads]


def accumulated(payloads):
    """The completion that the SDK makes of a finished stream."""
    assert payloads[-1] == "[DONE]"
    state = ChatCompletionStreamState()
    for chunk in chunks_of(payloads[:-1]):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.fixture(params=["whole", "stream"])
def completion_of(request):
    def write(events, **fields):
        if request.param == "whole":
            return ChatCompletion.model_validate(whole(chat_writer(**fields), events))
        return accumulated(streamed(chat_writer(stream=True, **fields), events))

    return write


def test_thinking_text_calls_and_usage(completion_of):
    completion = completion_of(EVENTS)
    (choice,) = completion.choices
    message = choice.message
    assert (completion.model, choice.finish_reason) == (MODEL, "tool_calls")
    assert (message.reasoning_content, message.content) == ("Hm", "One\u2028two")
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [("f", '{"a": 1}'), ("g", "{}")]
    assert len({call.id for call in message.tool_calls}) == 2
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (10, 5, 15)
    assert usage.prompt_tokens_details.cached_tokens == 4
    assert usage.completion_tokens_details.reasoning_tokens == 2


def test_interleaved_choices_stay_apart(completion_of):
    events = reply_of(Part(1, Text("b")), Text("a"), Part(1, Finish("length")), Finish("stop"))
    choices = completion_of(events, n=2).choices
    found = [(choice.index, choice.message.content, choice.finish_reason) for choice in choices]
    assert found == [(0, "a", "stop"), (1, "b", "length")]


def test_logprobs(completion_of):
    events = reply_of(Part(0, Text("é"), (logprob("é", -1.0),)), Finish("stop"))
    (entry,) = completion_of(events, top_logprobs=1).choices[0].logprobs.content
    assert (entry.token, entry.logprob, bytes(entry.bytes)) == ("é", -1.0, "é".encode())
    assert [(top.token, top.logprob) for top in entry.top_logprobs] == [("c", -0.25)]


@pytest.mark.parametrize(("contents", "content"), [([], ""), ([ToolCall("f", "{}")], None)])
def test_content_is_null_only_beside_a_call(contents, content):
    reply = whole(chat_writer(), reply_of(*contents, Finish("stop")))
    assert reply["choices"][0]["message"]["content"] == content


def test_usage_has_its_own_chunk_when_it_is_asked_for():
    writer = chat_writer(stream=True, stream_options={"include_usage": True})
    *chunks, last = chunks_of(streamed(writer, EVENTS)[:-1])
    assert all(chunk.usage is None for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], 15)


def test_a_keep_alive_is_an_empty_chunk_of_an_unfinished_choice():
    writer = chat_writer(stream=True, n=2)
    streamed(writer, [Part(0, Finish("stop"))])
    (chunk,) = chunks_of(sent([writer.keep_alive()]))
    (choice,) = chunk.choices
    assert (choice.index, choice.delta.to_dict(), choice.finish_reason) == (1, {}, None)


@pytest.mark.parametrize("diffusing", [False, True])
def test_a_failure_in_mid_stream(diffusing):
    writer = chat_writer(stream=True, diffusing=diffusing)
    streamed(writer, EVENTS[:4])
    (payload,) = sent(writer.failure(EngineLost("it died")))
    error = ErrorObject.model_validate(payload["error"])
    assert (error.type, error.code, error.message) == ("server_error", "engine_lost", "it died")


def test_a_preview_holds_the_whole_text_and_a_keep_alive_repeats_it():
    spans = [Span("One", settled=True, confidence=1.0), Span(" tow", settled=False, confidence=0.5)]
    snapshot = Snapshot(answer=spans, thought=[], step=1, progress=0.5)
    writer = chat_writer(stream=True, diffusing=True)
    _, preview = streamed(writer, [PreviewUpdate(0, lambda: snapshot)])
    assert chunks_of([preview])[0].choices[0].delta.content == "One tow"
    assert [span["settled"] for span in preview["diffusion_meta"]["spans"]] == [True, False]
    assert sent([writer.keep_alive()]) == [preview]

    events = reply_of(Thought("Hm"), Text("One"), Text(" two"), Finish("stop"))
    last, done = [payload for event in events for payload in sent(writer.frames(event))]
    (choice,) = chunks_of([last])[0].choices
    assert (choice.delta.content, choice.delta.reasoning_content) == ("One two", "Hm")
    assert last["diffusion_meta"]["diffusion_progress"] == 1
    assert (choice.finish_reason, done) == ("stop", "[DONE]")
