"""The main job: the real SDK, a real socket and the real starter."""

import pytest

from harness.server import REFERENCE, SLOWEST, Server, events_of

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a story about a dragon."}]
SENTENCE = "They are highly intelligent and can learn new skills and agility, from their owners."


def ask(server, messages=QUESTION, **fields):
    return server.sdk.chat.completions.create(model="any", messages=messages, **fields)


def test_it_answers_and_ends_by_itself(starter):
    reply = ask(starter)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.prompt_tokens == 37  # with the base model's default system message
    assert reply.usage.total_tokens == 37 + reply.usage.completion_tokens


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
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens
    assert chunks[-1].usage.prompt_tokens == whole.usage.prompt_tokens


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


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("masked"), "-m", "smol-masked") as server:
        yield server


@pytest.mark.parametrize("switch", [*REFERENCE, "early_stop"])
def test_the_masked_one_answers_with_each_part_of_the_fast_path_off(masked, switch):
    off = {switch: REFERENCE.get(switch, False)}
    assert "Paris" in ask(masked, max_tokens=12, extra_body=off).choices[0].message.content


@pytest.mark.parametrize(
    "fields", [SLOWEST, {"block_length": 4000}, {"preset": "fast", "ranking": "origin"}]
)
def test_the_fields_of_masked_models_are_still_accepted(starter, fields):
    assert "Paris" in ask(starter, max_tokens=12, extra_body=fields).choices[0].message.content


def test_drafts_save_steps_and_show_on_the_live_canvas(starter):
    copy = [{"role": "user", "content": f"Please repeat: {SENTENCE}"}]
    plain, drafted = (ask(starter, copy, extra_body={"draft_length": each}) for each in (0, None))
    assert plain.choices == drafted.choices and SENTENCE in plain.choices[0].message.content
    assert drafted.usage.steps < 0.7 * plain.usage.steps
    frames = ask(starter, copy, stream=True, extra_body={"diffusing": True})
    spans = [
        span for frame in frames for span in getattr(frame, "diffusion_meta", {}).get("spans", [])
    ]
    assert {span["settled"] for span in spans} == {False, True}


def test_a_request_without_a_limit_gets_one_of_1024_tokens(starter):
    settings = starter.http.get("/props").json()["default_generation_settings"]
    assert settings["params"]["n_predict"] == 1024
    response = starter.complete("1, 2, 3,", stop=",")
    assert starter.closing_record(response)["tokens"]["requested"] == 1024


@pytest.mark.slow  # a real model writes a thousand tokens
def test_without_a_limit_it_stops_at_1024_tokens(starter):
    assert ask(starter, STORY, logit_bias={2: -100}).usage.completion_tokens == 1024


def test_a_raw_prompt_may_hold_markers(starter):
    prompt = starter.http.post("/apply-template", json={"messages": QUESTION}).json()["prompt"]
    assert prompt.startswith("<|im_start|>system\nYou are a helpful AI assistant named SmolLM")
    reply = starter.sdk.completions.create(model="any", prompt=prompt, max_tokens=12)
    assert reply.choices[0].text == ask(starter, max_tokens=12).choices[0].message.content
    body = {"prompt": prompt, "n_predict": 12, "stream": True}
    with starter.http.stream("POST", "/completion", json=body) as response:
        *chunks, done = events_of(response)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == reply.choices[0].text
    assert (chunks[0]["object"], done) == ("text_completion.chunk", "[DONE]")


def test_the_llama_back_end_gives_the_masked_ones_reply(masked, serve):
    other = serve("--backend", "llama", model="smol-masked")
    replies = [ask(each, max_tokens=10, extra_body=REFERENCE) for each in (masked, other)]
    assert "llama back end" in other.log
    assert replies[0].choices == replies[1].choices
