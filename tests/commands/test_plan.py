"""`denoised plan`, against what a server then does."""

import json
from contextlib import ExitStack

import psutil
import pytest

from harness.ggufs.tiny import write_masked
from harness.server import refusal, run_command
from tests.support.hub import hub_environment, stand_in_hub
from tests.support.rpc import rpc_server

ROOMY_HOST = "--host-memory", "64G"
TIGHT = "--model-memory-mb", 1, "--bytes-per-token", 4096, "--memory-limit-mb", 525
SLOW = pytest.mark.slow  # a search for what fits sizes the published model's graphs many times


def plan(*arguments, env=None):
    done = run_command("plan", "--json", *arguments, env=env)
    found = json.loads(done.stdout)
    assert done.returncode == (not found["fits"])
    return found


@pytest.fixture(scope="module")
def gemma(published_file):
    return published_file("DiffusionGemma")


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("toy_file", ["--memory-limit-mb", 800]),
        ("toy_file", ["--context-pool-strict"]),
        ("tiny_file", ["-np", 6, "-c", 1024]),
        ("tiny_file", ["--memory-limit-mb", 600, "--context-pool-size", 0]),
    ],
)
def test_the_plan_is_what_the_server_reserves(request, serve, model, flags):
    path = request.getfixturevalue(model)
    found, memory = plan("-m", path, *flags), serve(*flags, model=path).memory()
    (planned,), (reserved,) = found["devices"], memory["devices"]
    assert planned["weights_bytes"] == reserved["model_bytes"] + memory["grammar_index_bytes"]
    assert planned["contexts_bytes"] + planned["scratch_bytes"] == reserved["pool_bytes"]
    assert found["concurrency"] == memory["default_requests_that_fit"] > 0
    assert found["binding_limit"] == memory["binding_limit"]
    assert found["longest_context"] == memory["largest_context_now"]


@pytest.mark.parametrize("model", ["tiny_file", "toy_file"])
def test_as_many_short_requests_run_at_once_as_planned(request, serve, model):
    path = request.getfixturevalue(model)
    flags = *TIGHT, "--context-pool-size", 1, "--context-pool-n-ctx", 512
    count = plan("-m", path, *flags)["concurrency"]
    assert count > 1
    server = serve(*flags, model=path)
    body = {"prompt": [5] * 256, "max_tokens": 256, "stream": True}
    with server.engine_paused(), ExitStack() as streams:
        for _ in range(count):
            streams.enter_context(server.http.stream("POST", "/v1/completions", json=body))
        memory = server.memory()
    assert (memory["active_requests"], memory["default_requests_that_fit"]) == (count, 0)


def test_a_reply_grows_to_the_longest_context_that_was_planned(serve, tiny_file):
    flags = *TIGHT, "--memory-limit-mb", 518, "--context-pool-size", 1, "--context-pool-n-ctx", 512
    found = plan("-m", tiny_file, *flags)
    longest = found["longest_context"]
    assert 512 < longest < found["context_limit"] == 4096
    told = run_command("plan", "-m", tiny_file, *flags).stdout
    assert f"prompt and reply: {longest} tokens (more memory would allow 4096)" in told
    server = serve(*flags)
    reply = server.complete([5] * (longest - 600), max_tokens=4000, diffusion_steps=8)
    assert reply.json()["usage"]["total_tokens"] == longest
    assert server.closing_record(reply)["context_growths"] == 1


def test_a_context_that_a_flag_names_must_fit_whole(tiny_file):
    flags = *TIGHT, "-c", 4096, "--context-pool-size", 1, "--context-pool-n-ctx", 512
    found = plan("-m", tiny_file, *flags)
    assert (found["concurrency"], found["longest_context"]) == (1, 512)


def test_an_imagined_gpu_is_planned_as_a_real_device_is(gemma):
    with rpc_server() as endpoint:
        real = plan("-m", gemma, "-np", 1, "-ngl", 99, "--rpc", endpoint)["devices"]
    size = f"{psutil.virtual_memory().total >> 20}M"  # as the device reports
    imagined = plan("-m", gemma, "-np", 1, "-ngl", 99, "--gpu-memory", size)["devices"]
    for ours, theirs in zip(imagined, real, strict=True):
        assert ours["weights_bytes"] == pytest.approx(theirs["weights_bytes"], 0.001)
    assert 1 <= imagined[1]["needed_bytes"] / real[1]["needed_bytes"] < 1.06


@SLOW
@pytest.mark.parametrize("cards", ["8G", "12G", "16G", "8G,8G"])
def test_with_no_flags_only_experts_leave_and_a_long_request_fits(gemma, cards):
    machine = "-m", gemma, "--gpu-memory", cards, *ROOMY_HOST
    found = plan(*machine)
    assert found["context_pool_size"] >= 1 and found["context_pool_n_ctx"] == 8192
    assert found["devices"][0]["layers"] == 0 and found["longest_context"] >= 32768
    fewer = plan(*machine, "--n-cpu-moe", found["host_expert_layers"] - 1)
    assert fewer["host_expert_layers"] == found["host_expert_layers"] - 1
    assert fewer["longest_context"] < 32768 or fewer["devices"][0]["layers"]


@SLOW
def test_a_small_host_gets_fewer_experts_at_the_cost_of_long_requests(gemma):
    machine = "-m", gemma, "--gpu-memory", "12G"
    roomy = plan(*machine, *ROOMY_HOST)
    host_mib = (roomy["devices"][0]["needed_bytes"] >> 20) - 100
    tight = plan(*machine, "--host-memory", f"{host_mib}M")
    assert tight["fits"] and tight["host_expert_layers"] < roomy["host_expert_layers"]


@pytest.mark.parametrize(
    ("model", "card"), [("LLaDA-8B", "6G"), pytest.param("DiffusionGemma", "4G", marks=SLOW)]
)
def test_whole_layers_leave_a_card_that_is_smaller_still(published_file, model, card):
    found = plan("-m", published_file(model), "--gpu-memory", card, *ROOMY_HOST)
    assert found["fits"] and all(device["layers"] for device in found["devices"])


def test_it_says_what_offloading_costs(gemma):
    machine = "-m", gemma, *ROOMY_HOST, "--gpu-memory"
    assert plan(*machine, "24G")["uploaded_bytes_per_step"] == 0
    assert "uploads" not in run_command("plan", *machine, "24G").stdout
    told = run_command("plan", *machine, "24G", "--cpu-moe").stdout
    assert "each step uploads up to 15.1 GB, which takes 605 ms" in told


@SLOW
def test_it_says_what_each_remedy_costs(gemma):
    told = run_command("plan", "-m", gemma, *ROOMY_HOST, "--gpu-memory", "12G", "-ngl", 99).stdout
    assert told.count("each step uploads") == 2


@pytest.mark.parametrize(
    ("model", "card", "architecture"),
    [
        ("LLaDA-MoE", "4G", "llada-moe"),
        pytest.param("DiffusionGemma", "12G", "diffusion-gemma", marks=SLOW),
    ],
)
def test_each_remedy_fits(published_file, model, card, architecture):
    machine = "-m", published_file(model), "--gpu-memory", card, *ROOMY_HOST
    machine += "-ngl", 99
    found = plan(*machine)
    assert (found["fits"], found["architecture"]) == (False, architecture)
    flags = [each["flags"].split() for each in found["remedies"]]
    assert [each[0] for each in flags] == ["--n-cpu-moe", "--n-gpu-layers"]
    assert all(plan(*machine, *each)["fits"] for each in flags)


def test_two_gpus_share_the_layers(gemma):
    found = plan("-m", gemma, "--gpu-memory", "16G,16G", *ROOMY_HOST)
    assert [each["layers"] for each in found["devices"]] == [0, 16, 15] and found["fits"]
    assert all(each["scratch_bytes"] for each in found["devices"][1:])


def test_what_the_server_refuses_does_not_fit(tiny_file):
    flags = "-m", tiny_file, "--memory-limit-mb", 600, "--context-pool-size", 9
    assert "memory is limited to 600 MiB" in refusal(*flags)
    told = run_command("plan", *flags)
    mended = plan(*flags, "--context-pool-size", 1)
    gives = f"{mended['concurrency']} at once, or one of {mended['longest_context']} tokens"
    assert told.returncode == 1 and f"--context-pool-size 1  ({gives})" in told.stdout
    assert "--gpu-memory: give a size like 24G" in run_command("plan", "--gpu-memory", 24).stderr


def test_a_model_on_the_hub_is_not_downloaded(tmp_path):
    path = write_masked(tmp_path / "m.Q4_K_M.gguf", vocabulary=80_000)
    assert path.stat().st_size > 40_000_000
    with stand_in_hub({"org/m": {path.name: path.read_bytes()}}) as (url, _):
        found = plan("-hf", "org/m", *ROOMY_HOST, env=hub_environment(url, tmp_path / "cache"))
    assert found == plan("-m", path, *ROOMY_HOST)
    assert not list(tmp_path.glob("cache/**/*.gguf"))
