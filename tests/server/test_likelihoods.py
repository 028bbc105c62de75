"""The log-probabilities of a prompt, in the forms that vLLM gives them."""

from contextlib import closing

import llama_cpp
import pytest

from denoised.fetch import smol
from denoised.fetch.starter import base_folder
from harness.ggufs.tiny import write_masked
from harness.server import events_of

TEXT = "The capital of France is Paris, and the capital of Italy is Rome."


def choice(server, prompt=TEXT, **fields):
    return server.complete(prompt, **fields).raise_for_status().json()["choices"][0]


def test_the_starters_scores_are_its_base_models(starter, tmp_path):
    smol.write_speculating(path := tmp_path / "base.gguf", base_folder(), None)
    with closing(llama_cpp.Llama(str(path), logits_all=True, verbose=False)) as base:
        base.eval(tokens := base.tokenize(TEXT.encode(), add_bos=False))
        theirs = base.logits_to_logprobs(base.scores[: len(tokens) - 1])
    found = choice(starter, tokens, echo=True, logprobs=1, prompt_logprobs=2, max_tokens=0)
    assert (found["text"], found["finish_reason"]) == (TEXT, "length")
    first, *ours = found["logprobs"]["token_logprobs"]
    assert first is found["prompt_logprobs"][0] is found["logprobs"]["top_logprobs"][0] is None
    # Each rounds its activations to 8 bits in its own way.
    assert ours == pytest.approx(theirs[range(len(ours)), tokens[1:]], abs=0.3)
    assert [
        TEXT[at:].startswith(token)
        for token, at in zip(
            found["logprobs"]["tokens"], found["logprobs"]["text_offset"], strict=True
        )
    ] == [True] * len(tokens)
    for token, logprob, entry in zip(tokens[1:], ours, found["prompt_logprobs"][1:], strict=True):
        own = entry[str(token)]
        assert own["logprob"] == logprob and own["decoded_token"] in TEXT
        assert sorted(each["rank"] for each in entry.values()) == sorted({1, 2, own["rank"]})


@pytest.mark.parametrize("bias", [{}, {"2": 100}, {"1": 100}], ids=["text", "end", "marker"])
def test_the_last_entry_is_always_the_one_generated_token(starter, bias):
    """lm-evaluation-harness drops it unseen."""
    fields = {"echo": True, "logprobs": 1, "logit_bias": bias}
    prompt, longer = (choice(starter, max_tokens=n, **fields)["logprobs"] for n in (0, 1))
    assert {key: values[:-1] for key, values in longer.items()} == prompt
    assert longer["token_logprobs"][-1] == max(longer["top_logprobs"][-1].values())


@pytest.mark.parametrize("name", ["starter", "tiny"])
def test_scoring_changes_neither_the_reply_nor_its_stream(request, name):
    server, fields = request.getfixturevalue(name), {"max_tokens": 6, "seed": 1}
    whole = choice(server, "Count: 1, 2, 3,", echo=True, logprobs=2, **fields)
    assert whole["text"] == "Count: 1, 2, 3," + choice(server, "Count: 1, 2, 3,", **fields)["text"]
    stream = server.complete("Count: 1, 2, 3,", echo=True, logprobs=2, stream=True, **fields)
    chunks = [each["choices"][0] for each in events_of(stream) if each != "[DONE]"]
    assert "".join(each["text"] for each in chunks) == whole["text"]
    for key, values in whole["logprobs"].items():
        assert [value for each in chunks for value in each["logprobs"][key]] == values


def test_the_prompt_cache_serves_only_what_is_not_scored(starter):
    prompt = "The keeper climbed the stairs once more. " * 12
    fields = {"echo": True, "logprobs": 0, "max_tokens": 0}
    tails = [starter.complete(prompt, logprob_start_len=-3, **fields).json() for _ in range(2)]
    whole = starter.complete(prompt, **fields).json()
    cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (*tails, whole)]
    assert cached[0] == cached[2] == 0 < cached[1]
    tail, every = (each["choices"][0]["logprobs"]["token_logprobs"] for each in (tails[1], whole))
    assert set(tail[:-3]) == {None} and None not in every[1:]
    assert tail[-3:] == pytest.approx(every[-3:], abs=0.2)


def test_a_chat_has_them_beside_its_choices(starter):
    reply = starter.chat(prompt_logprobs=0, logprobs=True, max_tokens=2).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert len(reply["choices"][0]["logprobs"]["content"]) == 2


def test_a_masked_model_takes_a_step_for_each_token_up_to_a_limit(tiny):
    prompt, fields = [40] * 300, {"echo": True, "logprobs": 0, "max_tokens": 0}
    error = tiny.complete(prompt, **fields).json()["error"]
    assert "--max-scoring-steps" in error["message"] and "logprob_start_len" in error["message"]
    usage = tiny.complete(prompt, logprob_start_len=295, **fields).json()["usage"]
    assert (usage["steps"], usage["completion_tokens"]) == (5, 0)


def test_a_canvas_model_echoes_but_names_the_alternative_to_scoring(toy):
    assert choice(toy, "Hi", echo=True, max_tokens=0)["text"] == "Hi"
    for response in (toy.complete(echo=True, logprobs=0), toy.chat(prompt_logprobs=1)):
        assert response.status_code == 400 and "/v1/systemone" in response.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"echo": True, "logprobs": 1, "suffix": "x"}, "suffix"),
        ({"echo": True, "logprobs": 1, "stream": True, "diffusing": True}, "diffusing"),
    ],
)
def test_what_cannot_go_with_them_is_named(tiny, fields, param):
    assert tiny.complete(**fields).json()["error"]["param"] == param


@pytest.mark.parametrize("prompt", ["Hé 🎉", "<|endoftext|>Hi", [0, 70, 71]])
def test_each_token_stands_at_its_offset_on_a_model_that_adds_a_start_token(
    serve, tmp_path, prompt
):
    server = serve(
        model=write_masked(tmp_path / "m.gguf", keys={"tokenizer.ggml.add_bos_token": True})
    )
    letters = dict.fromkeys(range(70, 80), 50)
    reply = server.complete(prompt, echo=True, logprobs=0, max_tokens=3, logit_bias=letters)
    (choice,) = reply.json()["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert tokens[0] == "<|endoftext|>" and offsets[-1] == len(choice["text"]) - 1
    for token, offset in list(zip(tokens, offsets, strict=True))[1:]:
        assert token.startswith("\\x") or choice["text"].startswith(token, offset)
