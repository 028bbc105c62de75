"""The whole path on a canvas model that knows a few exchanges by heart."""

import numpy as np
import pytest

from denoised.models.description import describe
from denoised.serving.model import Model
from denoised.settings import Settings
from harness.cases import CASES, ask, received
from harness.ggufs.tiny import rewrite
from harness.server import events_of, refusal
from tests.support.recorded import RANDOM_CANVAS

COUNT = CASES["canvases"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_each_exchange(toy, name, stream):
    choice, _ = ask(toy.sdk, CASES[name]["request"], stream=stream)
    assert received(choice) == CASES[name]["expect"]


def test_each_canvas_is_streamed_when_it_is_finished(toy):
    body = COUNT["request"] | {"stream": True}
    with toy.http.stream("POST", "/v1/chat/completions", json=body) as response:
        *chunks, _ = events_of(response)
    pieces = [text for chunk in chunks if (text := chunk["choices"][0]["delta"].get("content"))]
    assert [len(piece) for piece in pieces] == [16, 16, 6]


def test_the_limit_cuts_inside_a_canvas(toy):
    choice, usage = ask(toy.sdk, COUNT["request"] | {"max_tokens": 19}, stream=False)
    assert received(choice) == {
        "content": COUNT["expect"]["content"][:19],
        "finish_reason": "length",
    }
    assert usage.completion_tokens == 19


def test_a_raw_prompt_gets_one_bos_with_or_without_its_own(toy):
    prompt = "<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    replies = [toy.complete(start + prompt).json() for start in ("", "<bos>")]
    assert {reply["choices"][0]["text"] for reply in replies} == {"Hello there!"}
    assert replies[0]["usage"] == replies[1]["usage"] == toy.chat("Hi").json()["usage"]


def test_the_seed_and_each_setting_reach_the_sampler(serve):
    server = serve(
        "--canvas-steps",
        3,
        "--seed",
        1,
        "--temp",
        0,
        "--diffusion-steps",
        1,
        "--cpu-moe",
        model=RANDOM_CANVAS,
    )

    def outcome(**fields):
        response = server.complete(max_tokens=12, **fields)
        return response.json()["choices"][0]["text"], server.closing_record(response)["steps"]

    text, steps = outcome()
    assert steps == 3
    assert outcome(seed=1, temperature=2) == (text, steps)
    for change in (
        {"seed": 2},
        {"canvas_length": 4},
        {"canvas_steps": 5},
        {"canvas_t_max": 5},
        {"canvas_t_min": 0},
        {"canvas_entropy_bound": 100},
        {"canvas_stability": 0, "canvas_confidence": 50},
    ):
        assert outcome(**change) != (text, steps), change


@pytest.mark.parametrize("fields", [{"canvas_length": 4000}, {"canvas_t_min": 0.9}])
def test_impossible_settings_are_refused_by_name(toy, fields):
    assert [toy.chat("Hi", **fields).json()["error"]["param"]] == list(fields)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("blk.1.ffn_down_exps.scale", None, "is missing"),
        ("blk.2.attn_q.weight", np.zeros((8, 32), np.float32), "has shape [32, 8], not [32, 64]"),
        ("blk.2.attn_q.weight", np.zeros((64, 32), np.int32), "has type i32"),
        ("blk.0.attn_gate.weight", np.zeros(32, np.float32), "which we do not know"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, name, values, words):
    line = refusal("-m", rewrite(RANDOM_CANVAS, tmp_path / "m.gguf", {name: values}))
    assert name in line
    assert words in line


def test_a_type_that_ggml_does_not_know_is_refused_by_name(tmp_path):
    data, name = bytearray(RANDOM_CANVAS.read_bytes()), b"self_cond_up.weight"
    data[data.index(name) + len(name) + 4 + 2 * 8] = 200  # after its rank and its two sizes
    (tmp_path / "m.gguf").write_bytes(data)
    assert name.decode() in refusal("-m", tmp_path / "m.gguf")


def test_the_llama_back_end_is_refused(toy_file):
    assert "use --backend graph" in refusal("-m", toy_file, "--backend", "llama")


def test_an_empty_answer_is_retried_counted_and_reported(serve, toy_file):
    server = serve(model=toy_file)
    (end,) = server.http.post("/tokenize", json={"content": "<turn|>"}).json()["tokens"]
    silenced = {"logit_bias": {str(end): 100}, "canvas_steps": 2}

    def retries(response):
        return server.closing_record(response.raise_for_status())["canvas_retries"]

    assert retries(server.chat("Hi")) == retries(server.complete("Hi", **silenced)) == 0
    assert "--reasoning on" not in server.log
    empty = server.chat("Hi", **silenced)
    assert (retries(empty), empty.json()["usage"]["steps"]) == (3, 8)
    server.wait_for_log("empty reply after 3 retries.*--reasoning on")
    assert "denoised_canvas_retries_total 3.0" in server.http.get("/metrics").text


def test_an_empty_thought_and_white_space_are_no_answer(toy_file):
    model = Model(describe(toy_file), Settings())
    blank, answer = (
        set(model.tokenizer.encode(f"<|channel>thought\n<channel|>{text}", add_bos=False))
        for text in ("\n", "No")
    )
    assert blank <= model.blank_tokens and not answer <= model.blank_tokens


def test_a_request_for_exact_reserves_the_transposed_table(serve, toy_file):
    server, peaks = serve(model=toy_file), []
    for preset in ("balanced", "exact"):
        reply = server.chat(**CASES["hello"]["request"], preset=preset).json()
        assert reply["choices"][0]["message"]["content"] == "Hello there!"
        peaks.append(server.memory()["peak_request_memory_bytes"])
    always = serve("--preset", "exact", model=toy_file).memory()["model_memory_bytes"]
    assert peaks[1] - peaks[0] == always - server.memory()["model_memory_bytes"] > 0
