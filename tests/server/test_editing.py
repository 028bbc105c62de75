"""What editors need: a completion at any cursor, limits by line, other files, and predictions."""

import pytest

from harness.ggufs import blocks
from harness.server import events_of

LOOP = "def total(n):\n    s = 0\n    for i in ran"


def infill(server, prefix, suffix, **fields):
    body = {"input_prefix": prefix, "input_suffix": suffix, "n_predict": 32} | fields
    return server.http.post("/infill", json=body).json()


def text_of(response):
    return response.json()["choices"][0]["text"]


def ids_of(server, text):
    body = {"content": text, "add_special": True}
    return server.http.post("/tokenize", json=body).json()["tokens"]


@pytest.mark.parametrize(
    ("prefix", "start"),
    [
        ("def add(a, b):\n    return ", "a + b"),
        ("import numpy as np\nimport matplotlib.pyp", "lot as plt"),
        (LOOP, "ge("),
    ],
)
def test_a_completion_goes_on_inside_a_token(starter, prefix, start):
    assert text_of(starter.complete(prefix, max_tokens=4)).startswith(start)
    assert infill(starter, prefix, "\n\nprint(1)\n", n_predict=12)["content"].startswith(start)
    assert not text_of(starter.complete(ids_of(starter, prefix), max_tokens=4)).startswith(start)


def test_a_scored_prompt_stays_as_it_is(starter):
    unhealed = text_of(starter.complete(ids_of(starter, LOOP), max_tokens=2))
    assert text_of(starter.complete(LOOP, max_tokens=2, echo=True, logprobs=0)) == LOOP + unhealed


def test_a_continued_message_is_healed(starter):
    messages = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is Pa"},
    ]
    body = {"messages": messages, "max_tokens": 1}
    reply = starter.http.post("/v1/messages", json=body).json()
    assert reply["content"][0]["text"] == "ris"
    counted = starter.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    assert reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"] == counted


@pytest.mark.parametrize("suffix", ["", "\n        s += i\n    return s\n"])
def test_logprobs_usage_and_frames_have_only_the_new_text(starter, suffix):
    body = {"prompt": LOOP, "suffix": suffix, "max_tokens": 12, "logprobs": 3}
    reply = starter.complete(**body).json()
    (choice,) = reply["choices"]
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"]
    assert "ge" in choice["logprobs"]["top_logprobs"][0]
    assert reply["usage"]["completion_tokens"] == len(choice["logprobs"]["tokens"]) <= 12
    assert reply["usage"]["prompt_tokens"] == len(ids_of(starter, LOOP) + ids_of(starter, suffix))
    live = body | {"stream": True, "diffusing": True}
    with starter.http.stream("POST", "/v1/completions", json=live) as stream:
        frames = [each["choices"][0]["text"] for each in list(events_of(stream))[:-1]]
    assert frames[-1] == choice["text"]
    assert all(frame.startswith("ge") for frame in frames if frame)


@pytest.fixture(params=["tiny", "toy", "llada2", "nemotron", "llama"])
def any_family(request, serve, tmp_path):
    match request.param:
        case "llada2":
            return serve(model=blocks.write_llada2(tmp_path / "m.gguf", "2.1"))
        case "nemotron":
            return serve(model=blocks.write_nemotron(tmp_path / "m.gguf"))
        case "llama":
            return serve("--backend", "llama")
    return request.getfixturevalue(request.param)


def test_every_family_heals_within_its_limit(any_family):
    """Where the model keeps the prompt's tokens, the reply is that of the unhealed prompt."""
    added_steps = []
    for prompt in "Hello t", "Hello th", "Hello ", "Hello a":
        fields = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "draft_length": 0}
        healed = any_family.complete(prompt, **fields).json()
        plain = any_family.complete(ids_of(any_family, prompt), **fields).json()
        for name in "prompt_tokens", "completion_tokens":
            assert healed["usage"][name] == plain["usage"][name]
        added_steps.append(healed["usage"]["steps"] != plain["usage"]["steps"])
    assert any(added_steps)


def test_a_middle_can_end_inside_a_token(starter):
    prefix = "def size(items):\n    return len(items)\n\n\ndef is_empty(items):\n    if size(ite"
    assert infill(starter, prefix, ") == 0:\n        return True\n")["content"] == "ms"
    assert infill(starter, "import os\n\nprint(os.getcwd(", "))\n")["content"] == ""


def test_the_end_of_a_file_gets_no_prose(starter):
    prefix = "def add(a, b):\n    return "
    # A code fence and a blank line are nearly tied here, so rounding decides how the text goes on.
    middle, rest = text_of(starter.complete(prefix, max_tokens=12)).split("\n", 1)
    assert middle == "a + b" and rest.strip()
    reply = infill(starter, prefix, "")
    assert (reply["content"], reply["stop_type"]) == ("a + b", "eos")
    fim = starter.http.post("/v1/fim/completions", json={"prompt": prefix})
    assert text_of(fim) == "a + b"


def test_n_indent_ends_the_reply_with_its_scope(starter):
    reply = infill(starter, LOOP, "", n_indent=8)
    assert (reply["content"].split("\n")[1:], reply["stop_type"]) == (["        s += i"], "limit")


def test_t_max_predict_ms_ends_the_reply_with_its_line(starter):
    whole = infill(starter, LOOP, "", draft_length=0)["content"]
    reply = infill(starter, LOOP, "", draft_length=0, t_max_predict_ms=0.001)
    assert (reply["content"], reply["stop_type"]) == (whole.split("\n")[0], "limit")
    assert "\n" in whole


def test_t_max_predict_ms_ends_the_search_for_a_middle(starter):
    prefix = "DAYS = [\n    'Monday',\n    'Tuesday',\n    'Wed"
    suffix = "\n    'Sunday',\n]\n"
    whole = infill(starter, prefix, suffix, draft_length=0)
    hurried = infill(starter, prefix, suffix, draft_length=0, t_max_predict_ms=0.001)
    assert whole["content"].endswith("'Saturday',")
    assert hurried["content"] == "nesday',"


def test_the_oldest_files_make_way(serve):
    server = serve("-c", 256)
    files = [{"filename": name, "text": name * 80} for name in "xyz"]
    replies = [
        infill(server, "Hi", "!", n_predict=8, input_extra=extra, seed=1)
        for extra in (files, files[1:], files[2:], [{"text": "x" * 5000}], [])
    ]
    every, two, one, huge, none = [(each["tokens_evaluated"], each["content"]) for each in replies]
    assert every == two
    assert two[0] > one[0] > none[0]
    assert huge == none


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_prediction_saves_steps_and_changes_nothing(starter, temperature):
    def ask(**fields):
        messages = [{"role": "user", "content": "Write a short poem about rain."}]
        return starter.sdk.chat.completions.create(
            model="m", messages=messages, max_tokens=40, temperature=temperature, seed=2, **fields
        )

    plain = ask(extra_body={"draft_length": 0})
    text = plain.choices[0].message.content
    parts = [{"type": "text", "text": text}, {"type": "text", "text": " and so on"}]
    reply = ask(prediction={"type": "content", "content": parts})
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == text
    assert reply.usage.steps < plain.usage.steps / 3
    assert details.accepted_prediction_tokens > 30
    assert 3 <= details.rejected_prediction_tokens < 10


def test_a_model_that_cannot_use_a_prediction_accepts_none_of_it(toy):
    reply = toy.chat("Hi", prediction={"type": "content", "content": "Hello there!"}).json()
    details = reply["usage"]["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] == 0
    assert details["rejected_prediction_tokens"] == reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("wrong", ["text", {"content": 1}, {"type": "file", "content": ""}])
def test_a_malformed_prediction_is_named(toy, wrong):
    assert toy.chat(prediction=wrong).json()["error"]["param"].startswith("prediction")
