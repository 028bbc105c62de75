"""The contract with llama-diffusion-http: its flags, its fields, and the keys that it wrote."""

import json
import re
from pathlib import Path

import pytest

from denoised.cli.main import parse
from harness.cases import DATA
from harness.server import Server, events_of
from tests.support.keys import typed_paths

KEYS = json.loads((DATA / "predecessor-keys.json").read_text())
DOCS = Path(__file__).parents[2] / "docs"
OLD_COMMAND = """-ngl 99 -t 2 -n 32 --temp 0.8 --top-p 0.95 --top-k 40 --seed 1234
--ctx-headroom 64 --context-pool-size 1 --context-pool-n-ctx 512 --memory-limit-mb 1900
--token-memory-kb 256 --request-base-memory-mb 128 --http-worker-threads 0 --diffusion-steps 128"""

VALUED = {
    "model": "-m --model",
    "n_gpu_layers": "-ngl --n-gpu-layers",
    "threads": "-t --threads",
    "max_tokens": "-n --max-tokens",
    "temperature": "--temp --temperature",
    "processing_tokens": "--processing-tokens --allocated-tokens --alloc-tokens",
    "ctx_headroom_tokens": "--ctx-headroom-tokens --ctx-headroom",
    "memory_limit_mb": "--memory-limit-mb --mem-limit-mb",
    "memory_safety_margin_mb": "--memory-safety-margin-mb --mem-safety-margin-mb",
    "max_concurrent": "--max-concurrent --max-concurrent-requests -np",
    "n_ctx": "--n-ctx -c",
    "n_batch": "--n-batch -b",
    "n_ubatch": "--n-ubatch -ub",
    **{
        f"context_pool_{name}".replace("-", "_"): f"--context-pool-{name} --ctx-pool-{name}"
        for name in ("size", "n-ctx", "n-batch", "n-ubatch")
    },
}
PLAIN = """host port http-worker-threads top-p top-k seed diffusion-steps stream-chunk-chars
model-memory-mb bytes-per-token token-memory-kb request-base-memory-mb queue-timeout-ms
max-queue-requests max-queue-memory-mb audit-log"""
SWITCHES = """chat-template raw log-raw streaming context-pool-strict context-pool-clear
gpu-memory-guard post-context-memory-check fifo-queue serialize-context-creation
serialize-generation audit audit-full audit-memory-pressure"""


def test_every_flag_and_alias_sets_its_option():
    def value(name, *flags):
        return getattr(parse(["serve", *flags], {}).settings(), name.replace("-", "_"))

    for name, flags in (VALUED | {name: f"--{name}" for name in PLAIN.split()}).items():
        assert {str(value(name, flag, "1")) for flag in flags.split()} <= {"1", "1.0"}, name
    for name in SWITCHES.split():
        assert (value(name, f"--{name}"), value(name, f"--no-{name}")) == (True, False)
    assert value("audit-full", "--audit-verbose")
    assert not value("audit-full", "--audit-full", "--audit-summary")
    assert not value("audit-full", "--audit-full", "--audit-compact")
    assert not value("serialize-generation", "--serialize-generation", "--parallel-generation")
    assert value("gpu-memory-policy", "--gpu-memory-policy", "sum") == "sum"


def test_the_old_command_line_needs_no_subcommand():
    assert parse(["-m", "a.gguf"], {}) == parse(["serve", "-m", "a.gguf"], {})


@pytest.fixture(scope="module", params=["summary", "full"])
def old(request, tmp_path_factory, toy_file):
    flags = "-m", toy_file, *OLD_COMMAND.split(), f"--audit-{request.param}"
    with Server(tmp_path_factory.mktemp("old"), *flags) as server:
        server.form = request.param
        server.closing_record(server.chat("Hi"))
        server.closing_record(server.chat("Hi", n_ctx=8))
        yield server


def assert_keeps_keys(name, ours):
    theirs = {(path, kind) for kind, paths in KEYS[name].items() for path in paths.split()}
    assert not theirs - set(typed_paths(ours))


def test_every_key_keeps_its_name_place_and_type(old):
    assert_keeps_keys("memory", old.memory())
    assert_keeps_keys("models", old.http.get("/v1/models").json())
    assert_keeps_keys("chat", old.chat("Hi").json())
    assert_keeps_keys("completion", old.http.post("/completion", content='{"prompt": "Hi"}').json())
    with old.http.stream("POST", "/completion", json={"prompt": "Hi", "stream": True}) as response:
        assert_keeps_keys("last chunk", list(events_of(response))[-2])
    assert len({record["event"] for record in old.records()}) == 5
    for record in old.records():
        assert_keeps_keys(f"{old.form} {record['event']}", record)
        assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}Z", record["timestamp"])
    assert [record["request_id"] for record in old.records("request_begin")][:2] == [1, 2]
    assert f"[audit] {old.audit_path.read_text().splitlines()[0]}\n" in old.log


def test_the_figures_mean_what_they_did(old):
    memory = old.memory()
    assert memory["context_pool_memory_mib"] == 128 + 512 / 4
    assert (memory["peak_request_memory_mib"], memory["bytes_per_token"]) == (128, 256 << 10)
    loaded = memory["model_memory_mib"] + memory["grammar_index_mib"]
    assert memory["tracked_total_with_safety_mib"] == loaded + 256 + 512


def documented(page):
    """The names in a page's code spans, with `a_{b,c}` spelled out."""
    names = set()
    for span in re.findall(r"`([\w{},]+)`", (DOCS / page).read_text()):
        spelled = [span]
        while any("{" in each for each in spelled):
            parts = (re.fullmatch(r"(.*?)\{(.*?)\}(.*)", each) for each in spelled)
            spelled = [p[1] + option + p[3] for p in parts for option in p[2].split(",")]
        names.update(spelled)
    return names


def names_in(*values):
    return {
        part
        for value in values
        for path, _ in typed_paths(value)
        for part in re.findall(r"\w+", path)
    }


def test_the_reference_has_every_key(old, tiny):
    with tiny.endless_request():
        assert not names_in(tiny.memory()) - documented("memory.md")
    assert not names_in(*old.records()) - documented("audit.md") - documented("memory.md")


@pytest.mark.parametrize(
    ("key", "names"),
    [
        ("max_tokens", "max_tokens n_predict"),
        ("processing_tokens", "processing_tokens allocated_tokens alloc_tokens"),
        ("n_ctx", "n_ctx ctx_size context_size"),
        ("n_batch", "n_batch batch_size"),
        ("n_ubatch", "n_ubatch ubatch_size micro_batch_size"),
        ("ctx_headroom_tokens", "ctx_headroom_tokens context_headroom processing_headroom"),
    ],
)
def test_the_first_name_with_a_value_wins(toy, key, names):
    names = names.split()
    for first in range(len(names)):
        fields = {name: None if i < first else 100 + i for i, name in enumerate(names)}
        toy.closing_record(toy.chat("Hi", **fields))
        assert toy.records("request_begin")[-1]["request"][key] == 100 + first


def test_the_order_of_the_output_limits(tiny):
    def written(path, **fields):
        return tiny.http.post(path, json={"prompt": "Hi", "diffusion_steps": 2, **fields}).json()[
            "usage"
        ]["completion_tokens"]

    assert written("/completion", max_tokens=3, n_predict=4) == 4
    assert written("/v1/completions", max_tokens=3, n_predict=4) == 3
    assert written("/completion", max_tokens=3, n_predict=4, max_completion_tokens=5) == 5
    assert written("/completion", n_predict=-1) == 256


def test_chunks_are_cut_between_characters(toy):
    messages = [{"role": "user", "content": "Greet the world."}]
    stream = toy.sdk.chat.completions.create(
        model="any", messages=messages, stream=True, extra_body={"stream_chunk_size": 2}
    )
    pieces = [chunk.choices[0].delta.content or "" for chunk in stream]
    assert ("".join(pieces), max(map(len, pieces))) == ("Hej, 世界 🌍🎉 мир", 2)


def test_raw_output_and_no_streaming(serve, toy_file):
    server = serve("--raw", "--log-raw", "--no-streaming", model=toy_file)
    raw = "<|channel>thought\nHm.<channel|>Done."
    assert server.chat("Think anyway.").json()["choices"][0]["message"]["content"] == raw
    server.wait_for_log(re.escape(json.dumps(raw)))
    assert server.chat(stream=True).json()["error"]["param"] == "stream"


def test_no_chat_template_and_no_audit(serve):
    server = serve("--no-chat-template", "--no-audit")
    assert server.chat("Hi", max_tokens=1).json()["usage"]["prompt_tokens"] == len(
        "user: Hi\nassistant: "
    )
    assert "[audit]" not in server.log
    assert not server.audit_path.exists()
