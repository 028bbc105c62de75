"""`denoised serve` on the GPU, through the OpenAI SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness.cases import CASES, ask, received
from harness.ggufs.tiny import write_masked
from harness.server import run_command

QUICK = pytest.mark.quick
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture
def on_gpu(serve, gpu):
    servers = []

    def start(flags, model):
        servers.append(serve("--require-gpu", "-np", 2, "-c", 512, *flags.split(), model=model))
        assert f"back end on {gpu.name}" in servers[-1].log
        return servers[-1]

    yield start
    for server in servers:
        server.assert_all_released()
        assert "starting the engine again" not in server.log


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        pytest.param("", ["hello", "canvases", "thinking", "call"], marks=QUICK, id="a few"),
        *(pytest.param(f, list(CASES), id=f) for f in ("-fa auto", "-fa off", "-ngl 2", "-cmoe")),
    ],
)
def test_a_canvas_model_gives_the_replies_that_it_learned(on_gpu, toy_file, flags, names):
    server = on_gpu(flags, toy_file)

    def reply(index, name):
        return received(ask(server.sdk, CASES[name]["request"], stream=bool(index % 2))[0])

    with ThreadPoolExecutor(2) as clients:
        replies = list(clients.map(reply, range(len(names)), names))
    assert replies == [CASES[name]["expect"] for name in names]
    again, usage = ask(server.sdk, CASES["call"]["request"], stream=False)
    assert received(again) == CASES["call"]["expect"]
    assert usage.prompt_tokens_details.cached_tokens > 0


def chat(server, **fields):
    request = {"messages": [{"role": "user", "content": "Hello"}], "seed": 1, "logprobs": True}
    return ask(server.sdk, request | {"max_tokens": 16} | fields, stream=False)[0]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("llada", "", marks=QUICK),
        ("llada", "--backend llama"),
        ("llada-moe", "-cmoe"),
        ("dream", "-ngl 2"),
        ("rnd1", "-fa off"),
    ],
)
def test_a_masked_model_answers_as_on_the_cpu(on_gpu, serve, tmp_path, family, flags):
    path = write_masked(tmp_path / "m.gguf", family)
    server, cpu = on_gpu(flags, path), serve("-ngl", 0, model=path)

    # In one step, so that a near tie in a random model cannot change the later positions.
    fields = {"preset": "exact", "diffusion_steps": 1, "temperature": 0, "logit_bias": {"70": 2}}
    found, expected = (
        [each.logprob for each in chat(one, **fields).logprobs.content] for one in (server, cpu)
    )
    assert len(found) == 16
    assert np.median(np.abs(np.subtract(found, expected))) < 0.05

    drawn = [chat(server, temperature=3, top_p=0.7, seed=seed).message for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]

    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA, "strict": True}}
    request = {"messages": [{"role": "user", "content": "A city?"}], "response_format": form}
    with ThreadPoolExecutor(2) as clients:
        replies = clients.map(lambda stream: ask(server.sdk, request, stream=stream), (False, True))
        for choice, _ in replies:
            assert json.loads(choice.message.content)["city"] in ("Paris", "Oslo")


@pytest.mark.parametrize("model", ["tiny_file", "toy_file"])
def test_denoised_check_finds_the_numbers_right(request, gpu, model):
    # A software driver is slow at the command's questions.
    few_steps = "--canvas-steps", 2, "-n", 8
    done = run_command("check", "-m", request.getfixturevalue(model), "--require-gpu", *few_steps)
    assert "Logits against" in done.stdout and "MISMATCH" not in done.stdout, done.stderr
    assert f"on {gpu.name}" in done.stdout
