"""The writers of text completions: OpenAI's, Mistral's and llama-server's."""

import pytest
from openai.types import Completion, ErrorObject

from denoised.chat.pieces import Text
from denoised.errors import DeadlineExceeded
from denoised.serving.events import Finish, Part
from harness.server import valid
from tests.api.writing import logprob, reply_of, sent, streamed, whole, writer_for

BODIES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/fim/completions": {"prompt": "Hi", "suffix": "!"},
    "/completions": {"prompt": "Hi"},
    "/completion": {"prompt": "Hi"},
    "/infill": {"input_prefix": "Hi", "input_suffix": "!"},
}
EVENTS = reply_of(Text("One"), Text(" two"), Finish("length"))
every_route = pytest.mark.parametrize("path", BODIES)


def writer_of(path, **fields):
    return writer_for(path, **BODIES[path], **fields)


def choice_in(chunk):
    valid(chunk | {"object": "text_completion"})  # /completion has a name of its own for chunks
    (choice,) = chunk["choices"]
    return choice


@every_route
def test_a_whole_reply(path):
    completion = Completion.model_validate(whole(writer_of(path), EVENTS))
    (choice,) = completion.choices
    assert (choice.text, choice.finish_reason) == ("One two", "length")
    assert completion.usage.total_tokens == 15


@every_route
def test_a_stream(path):
    *chunks, done = streamed(writer_of(path, stream=True), EVENTS)
    found = [(choice["text"], choice["finish_reason"]) for choice in map(choice_in, chunks)]
    assert found == [("One", None), (" two", None), ("", "length")]
    assert (chunks[-1]["usage"]["total_tokens"], done) == (15, "[DONE]")


@every_route
def test_a_keep_alive_and_a_failure_in_mid_stream(path):
    writer = writer_of(path, stream=True)
    streamed(writer, EVENTS[:3])
    (chunk,) = sent([writer.keep_alive()])
    choice = choice_in({**chunk, "choices": [{"logprobs": None} | chunk["choices"][0]]})
    assert (choice["text"], choice["finish_reason"]) == ("", None)
    (payload,) = sent(writer.failure(DeadlineExceeded("too late")))
    assert ErrorObject.model_validate(payload["error"]).code == "deadline_exceeded"


def test_the_offsets_of_logprobs_count_characters():
    parts = [Part(0, Text(text), (logprob(text, -1.0),)) for text in "éa"]
    reply = whole(writer_of("/v1/completions", logprobs=1), reply_of(*parts, Finish("stop")))
    found = Completion.model_validate(reply).choices[0].logprobs
    assert (found.tokens, found.text_offset) == (["é", "a"], [0, 1])
    assert (found.token_logprobs, found.top_logprobs) == ([-1.0] * 2, [{"c": -0.25}] * 2)


def test_mistrals_clients_find_the_text_where_a_chat_has_it():
    reply = whole(writer_of("/v1/fim/completions"), EVENTS)
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "One two"}
    first = streamed(writer_of("/v1/fim/completions", stream=True), EVENTS)[0]
    assert first["choices"][0]["delta"] == {"content": "One"}


@pytest.mark.parametrize(
    ("finish", "stop_type", "word"),
    [
        (Finish("length"), "limit", ""),
        (Finish("stop"), "eos", ""),
        (Finish("stop", "END"), "word", "END"),
    ],
)
def test_llama_servers_keys(finish, stop_type, word):
    events = reply_of(Text("One"), finish)
    reply = whole(writer_of("/completions"), events)
    first, last, _ = streamed(writer_of("/completions", stream=True), events)
    assert (reply["content"], first["content"], first["stop"]) == ("One", "One", False)
    for ending in (reply, last):
        assert ending["stop"] is True
        assert (ending["stop_type"], ending["stopping_word"]) == (stop_type, word)
        timings = ending["timings"]
        assert (timings["prompt_n"], timings["predicted_per_second"]) == (6, 2.5)


def test_response_fields_choose_the_keys():
    writer = writer_of("/completions", response_fields=["content", "timings/cache_n", "nothing"])
    assert whole(writer, EVENTS) == {"content": "One two", "timings/cache_n": 4}
