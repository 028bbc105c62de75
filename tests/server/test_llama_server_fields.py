"""The fields that llama-server's clients, routers and SDKs read beside a reply's text."""

import json

import anthropic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from denoised.cli.main import parse
from denoised.errors import UsageError
from harness.server import events_of, run_command

HI = [{"role": "user", "content": "Hi"}]
PROMPT = "<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
LONG = "The keeper wrote in his log. " * 30


def streamed(server, path, **body):
    with server.http.stream("POST", path, json=body | {"stream": True}) as response:
        return [chunk for chunk in events_of(response) if isinstance(chunk, dict)]


def ids_of(server, text, **fields):
    return server.http.post("/tokenize", json={"content": text} | fields).json()["tokens"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": LONG}]}),
        ("/v1/responses", {"input": LONG}),
        ("/completion", {"prompt": LONG}),
    ],
)
def test_return_progress_shows_a_prefill_as_it_goes(toy, path, body):
    body |= {"return_progress": True, "n_batch": 64, "max_tokens": 1, "cache_salt": path}

    def reports():
        chunks = streamed(toy, path, **body, canvas_steps=1)
        return [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]

    first, again = reports(), reports()
    processed = [report["processed"] for report in first]
    assert processed[:3] == [0, 64, 128]
    assert processed == sorted(set(processed))
    assert processed[-1] == first[-1]["total"] == again[-1]["processed"]
    assert again[0]["processed"] == again[0]["cache"] > 128


def test_timings_come_at_the_end_or_with_each_chunk(starter):
    body = {"messages": HI, "max_tokens": 8, "draft_length": 0}
    *others, last = streamed(starter, "/v1/chat/completions", **body)
    assert last["timings"]["predicted_n"] == 8
    assert not any("timings" in chunk for chunk in others)
    _, *chunks = streamed(starter, "/v1/chat/completions", **body, timings_per_token=True)
    assert [chunk["timings"]["predicted_n"] for chunk in chunks] == [*range(1, 9), 8]


def test_tokens_and_probabilities_spell_the_reply(toy):
    body = {"prompt": PROMPT, "n_probs": 3}
    reply = toy.http.post("/completion", json=body | {"return_tokens": True}).json()
    entries = reply["completion_probabilities"]
    assert reply["tokens"] == [entry["id"] for entry in entries] == ids_of(toy, "Hello there!")
    assert {len(entry["top_logprobs"]) for entry in entries} == {3}
    chunks = streamed(toy, "/completion", **body, stream_chunk_chars=2)
    assert [token for chunk in chunks for token in chunk["tokens"]] == reply["tokens"]
    assert sum(len(chunk["completion_probabilities"]) for chunk in chunks) == len(entries)
    plain = toy.http.post("/completion", json={"prompt": PROMPT, "n_probs": 0}).json()
    assert plain["tokens"] == [] and "completion_probabilities" not in plain


def test_a_reply_has_the_settings_that_it_ran_with(tiny):
    settings = {"n_predict": 3, "seed": 7, "temperature": 0.5, "stop": ["zz"]}
    reply = tiny.http.post("/completion", json={"prompt": "Hi"} | settings).json()
    assert {name: reply["generation_settings"][name] for name in settings} == settings
    assert reply["system_fingerprint"].endswith(tiny.start_record()["version"])


def test_a_prompt_may_mix_ids_and_texts(toy):
    start, _, end = PROMPT.partition("Hi")
    for prompt in [start, *ids_of(toy, "Hi"), end], {"prompt_string": PROMPT}:
        assert (
            toy.http.post("/completion", json={"prompt": prompt}).json()["content"]
            == "Hello there!"
        )
    assert toy.complete([1, 2.5]).json()["error"]["param"] == "prompt"


def test_a_bias_may_name_a_text(toy):
    def first_token(bias):
        body = {"prompt": PROMPT, "logit_bias": bias, "n_predict": 1, "return_tokens": True}
        return toy.http.post("/completion", json=body).json()["tokens"]

    assert first_token([["x", 100]]) == first_token({"x": 100}) == ids_of(toy, "x")
    wrong = toy.http.post("/completion", json={"prompt": "a", "logit_bias": {"x": 101}})
    assert wrong.json()["error"]["param"] == "logit_bias"


def test_prompts_are_rendered_and_counted_as_they_are_served(toy):
    tokens = ids_of(toy, PROMPT, add_special=True)
    chat = {"model": "m", "messages": HI}
    assert toy.http.post("/v1/chat/completions/render", json=chat).json() == {"token_ids": tokens}
    rendered = toy.http.post("/v1/completions/render", json={"prompt": [PROMPT, [5]]}).json()
    assert rendered == [{"token_ids": tokens}, {"token_ids": [5]}]
    counted = toy.http.post("/v1/chat/completions/input_tokens", json=chat).json()["input_tokens"]
    assert counted == len(tokens) == toy.chat("Hi").json()["usage"]["prompt_tokens"]


def test_metrics_have_llama_servers_names_too(toy):
    def values():
        families = text_string_to_metric_families(toy.http.get("/metrics").text)
        return {sample.name: sample.value for each in families for sample in each.samples}

    before = values()
    response = toy.chat("Hi")
    toy.closing_record(response)
    timings = response.json()["timings"]
    for name, key in ("prompt_tokens", "prompt_n"), ("tokens_predicted", "predicted_n"):
        name = f"llamacpp:{name}_total"
        assert values()[name] - before[name] == timings[key]


def test_use_is_counted_by_key_label(serve, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("first-key ci\nsecond-key editor\n")
    server = serve("--api-key-file", keys)
    for key, limit in ("first-key", 2), ("second-key", 3), ("second-key", 4):
        server.http.headers["authorization"] = f"Bearer {key}"
        server.closing_record(server.complete([5, 6], max_tokens=limit))
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    found = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert found["denoised_key_requests_total", "editor"] == 2
    assert found["denoised_key_tokens_total", "editor", "generated"] == 7
    assert found["denoised_key_tokens_total", "ci", "prompt"] == 2
    summary = json.loads(run_command("audit", server.audit_path, "--json").stdout)
    use = {"requests": 2, "prompt_tokens": 4, "cached_tokens": 0, "output_tokens": 7}
    assert (list(summary["keys"]), summary["keys"]["editor"]) == (["ci", "editor"], use)
    assert "editor" in run_command("audit", server.audit_path).stdout


def test_a_flag_of_vllm_is_answered_with_ours():
    for flag, ours in ("--max-model-len", "-c"), ("--served_model_name", "--alias"):
        with pytest.raises(UsageError, match=f"vLLM's: .*{ours}"):
            parse(["serve", flag, "1"], {})


def test_both_sdks_get_the_model_under_any_name(toy):
    with anthropic.Anthropic(base_url=toy.url, api_key="none") as client:
        (model,) = client.models.list()
    assert (model.type, model.display_name) == ("model", toy.sdk.models.retrieve("any").id)
    assert model.created_at.year > 2000


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/v1/audio/speech", "/slots"])
def test_a_route_that_we_lack_says_why(toy, path):
    response = toy.http.post(path, json={"input": "a"})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "not_supported")
