"""The block families over HTTP: tiny random models, and SmolLM2 in Nemotron's layout."""

import json
from contextlib import closing

import llama_cpp
import pytest

from denoised.fetch import smol
from denoised.fetch.starter import ADAPTER, base_folder
from denoised.runtime import kernels
from harness.ggufs import blocks
from harness.ggufs.tiny import CHATML
from harness.server import Server, events_of, run_command
from tests.server.test_prompt_caching import LONG, cached

SECTION = ["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>"]
SECTION += ["<|tool_call_end|>", "<|tool_calls_section_end|>"]
# For each: its writer, the markers of its calls, and the server's flags.
KINDS = {
    "2.0": (blocks.write_llada2, ["<tool_call>", "</tool_call>"], []),
    "2.1": (blocks.write_llada2, ["<tool_call>", "</tool_call>"], []),
    "2.2": (blocks.write_llada2, SECTION, []),
    "mistral3": (blocks.write_nemotron, ["<tool_call>", "</tool_call>", "<function="], []),
    "dream": (blocks.write_nemotron, ["<tool_call>", "</tool_call>"], ["--no-self-speculation"]),
}
SCHEMA = {
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["s", "xl"]}},
    "required": ["ok", "size"],
}


@pytest.fixture(scope="module", params=KINDS)
def process(request, tmp_path_factory):
    (write, markers, flags), folder = KINDS[request.param], tmp_path_factory.mktemp("block")
    template = {"tokenizer.chat_template": CHATML + "{# tools " + " ".join(markers) + " #}"}
    path = write(folder / "m.gguf", request.param, keys=template, user_defined=markers)
    with Server(folder, "-m", path, "-n", 40, "-t", 1, *flags) as server:
        server.kind, server.path = request.param, path
        yield server


@pytest.fixture
def server(process):
    yield process
    process.assert_all_released()


def text_of(response):
    return response.raise_for_status().json()["choices"][0]["text"]


def test_the_prompt_cache_and_a_shared_step_leave_the_reply_alone(server, threads):
    first, again = (server.complete(LONG, max_tokens=8, seed=1) for _ in range(2))
    assert (cached(first), cached(again)) == (0, 128)
    together = list(threads.map(lambda _: server.complete(LONG, max_tokens=8, seed=1), range(3)))
    assert {text_of(each) for each in (again, *together)} == {text_of(first)}


def test_every_token_has_its_logprobs_and_the_limit_holds(server):
    bias = {str(token): 30 for token in range(40, 60)}
    reply = server.complete(logprobs=2, temperature=0.7, top_p=0.9, logit_bias=bias).json()
    (choice,), found = reply["choices"], reply["choices"][0]["logprobs"]
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 40)
    assert "".join(found["tokens"]) == choice["text"] and len(found["top_logprobs"][0]) == 2


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_schema_and_a_forced_call_hold(server, temperature):
    fields = {"max_tokens": 200, "temperature": temperature, "seed": 1}
    answer = server.chat(json_schema=SCHEMA | {"type": "object"}, **fields).json()["choices"][0]
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    forced = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = server.chat(**forced, **fields).json()["choices"][0]["message"]["tool_calls"]
    for text in (answer["message"]["content"], call["function"]["arguments"]):
        assert json.loads(text)["size"] in ("s", "xl")


@pytest.mark.parametrize("prompt", [4033, 4063])
def test_a_reply_may_end_with_the_context(server, prompt):
    usage = server.complete([9] * prompt, max_tokens=99, block_steps=2).json()["usage"]
    assert 4096 - 32 < usage["total_tokens"] <= 4096


def test_the_live_canvas_ends_with_the_plain_reply(server):
    body = {"prompt": "Hi", "seed": 1, "stream": True, "diffusing": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        *frames, last, _ = events_of(response)
    assert last["choices"][0]["text"] == text_of(server.complete("Hi", seed=1))
    assert frames


def test_infill_works_or_is_refused_by_name(server):
    reply = server.complete("a = ", suffix=" + 2", max_tokens=40).json()
    if server.kind.startswith("2."):
        assert reply["error"]["param"] == "suffix"
    else:
        assert reply["usage"]["steps"] > 16


def test_what_a_model_cannot_do_is_refused_by_name(server):
    fields = [{"block_length": 4000, "self_speculation": False}]
    if server.kind.startswith("2."):
        fields += [{"self_speculation": True}]
    else:
        fields += [{"edit_threshold": 0.5}, {"draft_length": 32}]
    fields += [{"block_length": 16}] * (server.kind == "2.2")
    for each in fields:
        assert server.complete(**each).json()["error"]["param"] == next(iter(each))


@pytest.mark.parametrize("process", ["2.2", "mistral3"], indirect=True)
def test_plan_and_check(process):
    assert run_command("plan", "-m", process.path).returncode == 0
    printed = run_command("check", "-m", process.path).stdout
    assert "Logits against" in printed and "MISMATCH" not in printed
    assert ("Attention over a long context" in printed) == bool(kernels.available())


QUESTIONS = [
    "Why is the sky blue?",
    "Count from one to twenty.",
    "Write a Python function that adds.",
]
SYSTEM = "<|im_start|>system\nYou answer in plain words that a child would know.<|im_end|>\n"
PROMPTS = [
    f"{SYSTEM}<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    for question in QUESTIONS
]


@pytest.fixture(scope="module")
def base_file(tmp_path_factory):
    """SmolLM2 with no adapter, and not quantised."""
    path = tmp_path_factory.mktemp("base") / "m.gguf"
    smol.write_speculating(path, base_folder(), None, "F32")
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def expected(base_file):
    """libllama's greedy replies."""
    model = llama_cpp.Llama(str(base_file), n_threads=1, n_threads_batch=1, verbose=False)
    with closing(model):
        greedy = {"temperature": 0, "repeat_penalty": 1, "max_tokens": 24}
        return [model(prompt, **greedy)["choices"][0]["text"] for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("adapter", "flags"),
    [(None, ["--no-shift-logits"]), (ADAPTER, [])],
    ids=["Nemotron's", "the starter's"],
)
def test_self_speculation_on_real_weights_gives_libllamas_greedy_reply(
    serve, tmp_path, threads, base_file, expected, adapter, flags
):
    path = tmp_path / "m.gguf"
    if adapter:
        smol.write_speculating(path, base_folder(), adapter, "F32")
    else:
        path.hardlink_to(base_file)
    server = serve("-n", 24, *flags, "--draft-length", 3, "-c", 256, model=path)
    alone = server.complete(PROMPTS[0])
    with server.engine_paused():  # so that all three start together
        replies = [threads.submit(server.complete, prompt) for prompt in PROMPTS]
        server.wait_for_memory(active_requests=3)
    together = [reply.result() for reply in replies]
    path.unlink()
    assert [text_of(each) for each in (alone, *together)] == [expected[0], *expected]
    assert cached(alone) == 0 and all(map(cached, together))
    assert server.closing_record(together[1])["batch_size"] > 1
    saved = sum(u["completion_tokens"] - u["steps"] for u in (r.json()["usage"] for r in together))
    assert (saved > 0) == bool(adapter)
