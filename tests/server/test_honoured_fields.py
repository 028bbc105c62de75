"""The fields of vLLM and llama-server that change a reply do so."""

import re

import pytest

from harness.cases import CASES
from harness.server import Server
from tests.support.recorded import RANDOM_CANVAS

CAPITAL = "The capital of France is"
THINKING = CASES["thinking"]["request"]
RAW = "<|turn>user\nThink anyway.<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"


def choice(response):
    (only,) = response.raise_for_status().json()["choices"]
    return only


def tokens(server, text):
    return server.http.post("/tokenize", json={"content": text}).json()["tokens"]


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """A canvas model whose replies depend on its noise."""
    with Server(
        tmp_path_factory.mktemp("noisy"), "-m", RANDOM_CANVAS, "--canvas-steps", 2
    ) as server:
        yield server


@pytest.fixture(params=["tiny", "noisy", "starter"])
def any_method(request):
    return request.getfixturevalue(request.param)


def test_each_salt_has_its_own_cache(starter):
    def cached(**fields):
        usage = starter.complete("Salt and sea. " * 20, max_tokens=1, **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}]
    assert [cached(**salt) for salt in salts * 2] == [False] * 3 + [True] * 3


@pytest.mark.parametrize(("included", "text"), [(False, " Paris"), (True, " Paris.")])
def test_a_stop_token_or_text_ends_the_reply_and_may_be_included(starter, included, text):
    for stop in ({"stop": "."}, {"stop_token_ids": tokens(starter, ".")}):
        found = choice(starter.complete(CAPITAL, include_stop_str_in_output=included, **stop))
        assert (found["text"], found["finish_reason"]) == (text, "stop")


def test_a_stop_may_spell_a_special_token(toy):
    prompt = toy.http.post("/apply-template", json=CASES["two-calls"]["request"]).json()["prompt"]
    whole, cut = (choice(toy.complete(prompt, seed=1, stop=stop)) for stop in ([], "<tool_call|>"))
    assert (whole["text"].count("call:"), cut["text"].count("call:")) == (2, 1)


def test_false_bans_a_token(starter):
    bias = [[*tokens(starter, " Paris"), False]]
    assert "Paris" not in choice(starter.complete(CAPITAL, max_tokens=1, logit_bias=bias))["text"]


def test_only_the_allowed_tokens_are_written(any_method):
    allowed = [token for letter in "xyz" for token in tokens(any_method, letter)]
    found = choice(any_method.complete(allowed_token_ids=allowed, max_tokens=20, temperature=1))
    assert re.fullmatch("[xyz]{20}", found["text"])


def test_a_bad_word_is_never_written(any_method):
    allowed = dict.fromkeys((token for letter in "xy" for token in tokens(any_method, letter)), 60)
    fields = {"logit_bias": allowed, "max_tokens": 40, "temperature": 1, "seed": 1}
    word = choice(any_method.complete(**fields))["text"][4:7]
    assert word not in choice(any_method.complete(**fields, bad_words=[word]))["text"]


@pytest.mark.parametrize("word", ["Paris", "is Paris", " Paris"])
def test_a_bad_word_is_not_spelled_with_other_tokens_either(starter, word):
    found = choice(starter.chat("What is the capital of France?", bad_words=[word], max_tokens=24))
    assert word not in found["message"]["content"] and "France" in found["message"]["content"]


def test_the_penalties_count_only_the_last_tokens(starter):
    def text(**fields):
        return choice(starter.complete("a b c d a b c d a b c", max_tokens=1, **fields))["text"]

    assert text(repeat_penalty=10, repeat_last_n=3) == text() != text(repeat_penalty=10)


def test_thinking_can_be_hidden_or_left_in_the_content(toy):
    hidden, inline = (
        choice(toy.chat(**THINKING, seed=1, **fields))["message"]
        for fields in ({"include_reasoning": False}, {"reasoning_format": "none"})
    )
    assert hidden == {"role": "assistant", "content": "It is 12."}
    assert (
        inline["content"] == "<|channel>thought\nThree fours make 12, I think.<channel|>It is 12."
    )


def test_special_tokens_can_be_kept_in_the_reply_and_left_out_of_the_prompt(toy):
    assert "<|channel>" in choice(toy.complete(RAW, seed=1, skip_special_tokens=False))["text"]
    usual, without = (toy.complete(RAW, add_special_tokens=adds).json() for adds in (True, False))
    assert usual["usage"]["prompt_tokens"] == without["usage"]["prompt_tokens"] + 1


@pytest.mark.parametrize(
    "greedy", [{"temperature": 0}, {"temperature": 0, "seed": -1}, {"top_k": 1}]
)
def test_greedy_decoding_repeats_on_a_canvas_model(noisy, greedy):
    def texts(**fields):
        return {choice(noisy.complete(max_tokens=16, **fields))["text"] for _ in range(4)}

    assert len(texts(**greedy)) == 1 < len(texts())


def test_load_changes_no_greedy_reply_of_a_masked_model(serve, threads):
    server = serve("-np", 8)

    def text(number):
        return choice(server.complete(f"Say {number}", max_tokens=48))["text"]

    assert list(threads.map(text, range(8))) == list(map(text, range(8)))


def test_no_output_on_messages_only_fills_the_prompt_cache(starter):
    body = {"messages": [{"role": "user", "content": "Warm me. " * 30}], "cache_salt": "warm"}
    first, second = (
        starter.http.post("/v1/messages", json=body | {"max_tokens": limit}).json()
        for limit in (0, 1)
    )
    assert (first["content"], first["stop_reason"]) == ([], "max_tokens")
    assert (first["usage"]["output_tokens"], first["usage"]["steps"]) == (0, 0)
    assert second["usage"]["input_tokens"] <= 16 < second["usage"]["cache_read_input_tokens"]
