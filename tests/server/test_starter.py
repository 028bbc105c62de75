"""The main job: the real SDK, a real socket and the real starter."""

import pytest

from scripts.support.server import REFERENCE, events_of

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a story about a dragon."}]


def ask(server, messages=QUESTION, **fields):
    return server.sdk.chat.completions.create(model="any", messages=messages, **fields)


def test_it_answers_and_ends_by_itself(starter):
    reply = ask(starter)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.prompt_tokens == 16
    assert reply.usage.total_tokens == 16 + reply.usage.completion_tokens


def test_it_says_that_it_is_a_demonstration_and_names_a_real_model(starter):
    assert "small demonstration" in starter.log
    assert "-hf " in starter.log


def test_the_stream_is_the_whole_reply_in_several_pieces(starter):
    whole = ask(starter, max_tokens=12)
    chunks = list(ask(starter, max_tokens=12, stream=True))
    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    assert "".join(pieces) == whole.choices[0].message.content
    assert len(pieces) > 2
    assert [chunk.choices[0].delta.role for chunk in chunks].count("assistant") == 1
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert chunks[-1].usage == whole.usage


def test_the_limit_cuts_the_reply(starter):
    reply = ask(starter, STORY, max_tokens=5)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 5)


def test_a_stop_text_ends_the_reply_and_is_not_sent(starter):
    whole = ask(starter, max_tokens=24).choices[0].message.content
    reply = ask(starter, max_tokens=24, stop="aris")
    assert reply.choices[0].message.content == whole.partition("aris")[0]
    assert reply.choices[0].finish_reason == "stop"


def test_the_same_seed_gives_the_same_reply(starter):
    def story(seed):
        return ask(starter, STORY, max_tokens=12, temperature=1.2, seed=seed).choices[0].message

    assert story(1) == story(1) != story(2)


@pytest.mark.parametrize("switch", [*REFERENCE, "early_stop"])
def test_it_answers_with_each_part_of_the_fast_path_off(starter, switch):
    off = {switch: REFERENCE.get(switch, False)}
    assert "Paris" in ask(starter, max_tokens=12, extra_body=off).choices[0].message.content


def test_a_raw_prompt_may_hold_markers(starter):
    prompt = f"<|im_start|>user\n{QUESTION[0]['content']}<|im_end|>\n<|im_start|>assistant\n"
    reply = starter.sdk.completions.create(model="any", prompt=prompt, max_tokens=12)
    assert reply.choices[0].text == ask(starter, max_tokens=12).choices[0].message.content
    body = {"prompt": prompt, "n_predict": 12, "stream": True}
    with starter.http.stream("POST", "/completion", json=body) as response:
        *chunks, done = events_of(response)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == reply.choices[0].text
    assert (chunks[0]["object"], done) == ("text_completion.chunk", "[DONE]")


def test_the_llama_back_end_gives_the_same_reply(starter, serve):
    other = serve("--backend", "llama", model=None)
    replies = [ask(each, max_tokens=10, extra_body=REFERENCE) for each in (starter, other)]
    assert "llama back end" in other.log
    assert replies[0].choices == replies[1].choices
