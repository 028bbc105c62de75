"""Each field of an audit record that names a fact is held against that fact."""

import json
import time

import pytest

from denoised import __version__
from harness.ggufs import blocks
from harness.server import Server
from tests.support.recorded import RANDOM_CANVAS

# The engine writes down what it really runs.
SPY = """
import json
from denoised.engine.core.loop import Loop
compute = Loop._compute
def spy(self, jobs, layers):
    with open("steps.jsonl", "a") as file:
        for job in jobs if not layers or not layers.start else ():
            step = job.segment
            warm = self._contexts.pool._warm
            slot = warm.index(job.lease.context) + 1 if job.lease.context in warm else -1
            ends = [step.start + int(row) + 1 for row in step.outputs]
            print(json.dumps([job.number, slot, len(step.tokens), ends]), file=file)
    return compute(self, jobs, layers)
Loop._compute = spy
"""


@pytest.fixture(scope="module", params=["masked", "canvas", "block"])
def folder_and_model(request, tmp_path_factory, tiny_file):
    folder = tmp_path_factory.mktemp("facts")
    if request.param == "block":
        return folder, blocks.write_llada2(folder / "m.gguf", "2.0")
    return folder, tiny_file if request.param == "masked" else RANDOM_CANVAS


@pytest.fixture(scope="module", params=["--audit-summary", "--audit-full"])
def spied(request, folder_and_model):
    parent, model = folder_and_model
    (folder := parent / request.param).mkdir()
    flags = "-m", model, request.param, "--canvas-steps", 2, "-t", 1, "--api-key", "k", "-np", 3
    with Server(folder, *flags, prelude=SPY) as server:
        server.http.headers.update({"authorization": "Bearer k", "user-agent": "facts/1"})
        server.steps_path = folder / "steps.jsonl"
        yield server


def flat(record, prefix=""):
    for key, value in record.items():
        yield from (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
        )


def assert_true(record, facts):
    """Takes each fact with its keys in the two forms. A record must have some key of most."""
    found = dict(flat(record))
    stated = {
        key: (found[key], fact) for keys, fact in facts for key in keys.split() if key in found
    }
    assert {key: pair for key, pair in stated.items() if pair[0] != pair[1]} == {}
    assert len(stated) > len(facts) * 2 / 3


def test_the_start(spied):
    (model,) = spied.http.get("/v1/models").json()["data"]
    assert_true(
        spied.start_record(),
        [
            ("version", __version__),
            ("backend", "graph"),
            ("model model_name server.model_name", model["id"]),
            ("model_arch server.model_arch", model["architecture"]),
            ("model_path server.model_path", model["path"]),
            ("host server.host", "127.0.0.1"),
            ("port server.port", int(spied.url.rpartition(":")[2])),
            ("max_concurrent_requests server.max_concurrent_requests", 3),
            ("n_gpu_layers", 0),
            ("n_threads", 1),
        ],
    )


@pytest.mark.parametrize(
    "fields", [{}, {}, {"max_tokens": 3}, {"n_ubatch": 32}, {"n_ctx": 4000, "temperature": 0.7}]
)
def test_a_reply(spied, fields):
    fields = {"prompt": "Hello there. " * 6, "max_tokens": 40, "ignore_eos": True} | fields
    began, response = time.monotonic(), spied.complete(**fields)
    seconds, record, reply = (
        time.monotonic() - began,
        spied.closing_record(response),
        response.json(),
    )
    (choice,), usage, found = reply["choices"], reply["usage"], dict(flat(record))
    ticket = found.get("queue.ticket") or found["memory.queue_ticket"]
    run = [json.loads(line) for line in spied.steps_path.read_text().splitlines()]
    run = [step[1:] for step in run if step[0] == ticket]
    (slot,) = {slot for slot, _, _ in run}
    steps = [ends for _, _, ends in run if ends]
    is_canvas = record["model_arch"] == "diffusion-gemma"
    assert_true(
        record,
        [
            ("endpoint", "/v1/completions"),
            ("user_agent", "facts/1"),
            ("x_request_id", response.headers["x-request-id"]),
            ("success", True),
            ("choices", 1),
            ("finish_reason", choice["finish_reason"]),
            ("preset", reply["preset"]),
            ("steps", len(steps)),
            ("batch_size", 1),
            ("queue_place", 0),
            ("waited_for", []),
            ("context_growths", 0),
            ("pauses", 0),
            ("timing_s.paused", 0),
            ("cached_tokens", usage["prompt_tokens_details"]["cached_tokens"]),
            ("output_tokens tokens.output tokens.output_tokens", usage["completion_tokens"]),
            ("tokens.prompt tokens.prompt_tokens", usage["prompt_tokens"]),
            ("tokens.requested tokens.requested_max_tokens", fields["max_tokens"]),
            (
                "tokens.canvas_processed tokens.canvas_tokens_processed",
                max(map(max, steps)) - usage["prompt_tokens"],
            ),
            ("allocation.context_pool_slot memory.context_pool_slot_id", slot),
            ("allocation.context_reused memory.context_reused", slot != -1),
            ("sizes.clean_chars", len(choice["text"])),
            ("config.temperature", 0 if is_canvas else fields.get("temperature", 0)),
            ("config.n_gpu_layers", 0),
        ],
    )
    most_rows = found.get("allocation.n_ubatch") or found["diffusion.n_ubatch"]
    assert all(rows <= most_rows for _, rows, ends in run if not ends)
    timing = record["timing_s"]
    assert (
        timing["encoding"] + timing["denoising"]
        <= timing["generation"]
        <= timing["total"]
        <= seconds
    )
    assert spied.complete(**fields, seed=record["seed"]).json()["choices"] == [choice]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_fails_while_it_is_written_is_a_failure(serve, stream):
    code = "from denoised.api.dialects import choices; choices._usage = lambda _: {'x': 1e999}"
    server = serve(prelude=code)
    response = server.complete(max_tokens=2, stream=stream)
    assert response.status_code == (200 if stream else 500) and "generation_failed" in response.text
    assert server.closing_record(response)["cause"] == "generation_failed"
