"""The server and `denoised check` on two RPC devices."""

import json
import re
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from denoised.cli.check.command import check_model
from denoised.models import llada
from denoised.runtime.graph import ROPE_HALVES
from denoised.settings import Settings
from harness.ggufs import published
from harness.ggufs.published import MASKED
from harness.ggufs.tiny import write_masked
from harness.server import refusal, run_command
from tests.support.recorded import RANDOM_CANVAS
from tests.support.rpc import free_port, rpc_server

NARROW = {"vocabulary": 512, "layers": 4, "width": 256, "inner": 256, "heads": 2, "kv_heads": 2}


@pytest.fixture
def rpc():
    with rpc_server() as first, rpc_server() as second:
        yield "--rpc", f"{first},{second}"


def test_each_device_is_accounted_separately(rpc, serve, tiny):
    server = serve(*rpc, "-ts", "1,1", "--memory-limit-mb", 600, "--context-pool-size", 0)
    here, there = (each.complete(max_tokens=9, block_length=4).json() for each in (tiny, server))
    assert here["choices"] == there["choices"]
    with server.endless_request():
        memory = server.memory()
    devices = {each["name"]: each for each in memory["devices"]}
    assert list(devices) == ["CPU", "RPC0", "RPC1"]
    assert all(each["model_bytes"] and each["active_bytes"] for each in devices.values())
    assert memory["memory_limit_bytes"] == devices["RPC0"]["limit_bytes"] == 600 << 20
    assert (memory["gpu_memory_detected"], memory["gpu_adapter_count"]) == (True, 2)
    assert "of RPC0 memory" in server.complete(n_ctx=1_000_000).json()["error"]["message"]


def test_experts_make_way_with_no_flags_and_stay_put_after_a_restart(rpc, serve, tmp_path):
    path = tmp_path / "m.gguf"
    published.write_masked(path, replace(MASKED["LLaDA-MoE"], **NARROW))
    flags = *rpc, "--device", "RPC1", "--memory-safety-margin-mb", 0, "-c", 256
    whole = json.loads(run_command("plan", "--json", "-m", path, *flags, "-np", 1).stdout)
    limit = (whole["devices"][1]["needed_bytes"] >> 20) - 6
    planned = run_command("plan", "--json", "-m", path, *flags, "--memory-limit-mb", limit).stdout
    server = serve(*flags, "--memory-limit-mb", limit, model=path)
    assert 0 < json.loads(planned)["host_expert_layers"] < 4
    assert json.loads(planned)["placement"] in server.log
    before = server.complete(max_tokens=4).json()["choices"]
    server.engine.kill()
    server.wait_for_log("running again")
    assert server.complete(max_tokens=4).json()["choices"] == before


def test_a_gpu_that_holds_nothing_is_refused_if_one_is_required(rpc, tiny_file):
    flags = *rpc, "--device", "RPC1", "--memory-limit-mb", 1
    assert "not even one layer fits" in refusal("-m", tiny_file, *flags, "--require-gpu")


def test_auto_offloads_as_many_layers_as_the_budget_holds(rpc, serve, starter_file):
    flags = *rpc, "--device", "RPC1", "-c", 256, "--memory-safety-margin-mb", 0, "--audit-full"
    flags += "--memory-limit-mb", 220, "--context-pool-size", 1
    with serve(*flags, model=starter_file) as server:
        assert "Paris" in server.chat("What is the capital of France?", max_tokens=8).text
        layers = server.start_record()["n_gpu_layers"]
    assert 1 < layers < 30
    assert "try -ngl auto" in refusal("-m", starter_file, *flags, "-ngl", layers + 1)


def test_a_restarted_engine_takes_the_same_placement(rpc, serve):
    server = serve(*rpc, "-ngl", 3, "-ts", "1,2", "--require-gpu")
    before = server.complete(max_tokens=9).json()["choices"]
    server.engine.kill()
    server.wait_for_log("running again")
    assert server.complete(max_tokens=9).json()["choices"] == before


def test_an_abort_gives_ggmls_reason_to_the_log_and_the_audit_record(serve):
    with ExitStack() as device:
        server = serve("--rpc", device.enter_context(rpc_server()))
        with server.endless_request() as response:
            device.close()
            assert "engine_lost" in response.read().decode()
    reason = server.closing_record(response)["error"]
    assert re.match(r"the engine was ended by SIGABRT \(.*ggml-rpc.cpp:\d+: .*RPC server", reason)
    assert "/ggml-rpc.cpp" not in reason
    server.wait_for_log(re.escape(f"{reason}; starting the engine again"))


def test_fewer_contexts_than_asked_for_get_a_warning(serve):
    flags = "-np", 16, "-c", 4096
    short = serve(*flags, "--memory-limit-mb", 700)
    size = short.memory()["context_pool_size"]
    assert f"memory holds only {size} of the 16 warm contexts" in short.log
    assert "memory holds only" not in serve(*flags).log


def test_the_list_of_devices(rpc):
    lines = run_command("serve", "--list-devices", *rpc).stdout.splitlines()
    assert [line.split(":")[0].strip() for line in lines] == [
        "Available devices",
        "CPU",
        "RPC0",
        "RPC1",
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "CUDA7"], "there is no GPU CUDA7"),
        (["-sm", "none", "-mg", 2], "--main-gpu must be below 2"),
        (["-ts", "1,1,1"], "more shares than GPUs in use (2)"),
        (["--rpc", "127.0.0.1:{port}"], "no ggml-rpc-server answers"),
    ],
)
def test_a_wrong_choice_of_devices_is_refused(rpc, tiny_file, flags, words):
    flags = [str(flag).format(port=free_port()) for flag in flags]
    assert words in refusal("-m", tiny_file, *rpc, *flags)


def test_ngl_without_a_gpu_only_warns(serve):
    assert "-ngl has no effect" in serve("-ngl", 99).log


@pytest.mark.parametrize("canvas", [False, True])
def test_check_finds_the_numbers_right_and_prints_what_a_report_needs(rpc, tmp_path, canvas):
    path = (
        RANDOM_CANVAS if canvas else write_masked(tmp_path / "m.gguf", "llada-moe", quants=["Q8_0"])
    )
    result = run_command("check", "-m", path, *rpc)
    assert "Logits against" in result.stdout and "MISMATCH" not in result.stdout, result.stderr
    for words in (
        "llama-cpp-python",
        "on RPC1",
        "fall back to the CPU: none",
        "Memory on RPC0",
        " ms",
    ):
        assert words in result.stdout
    assert ("against libllama" in result.stdout) != canvas


def test_check_fails_on_a_graph_that_differs_and_says_what_to_try(tiny_file, monkeypatch, capsys):
    monkeypatch.setattr(llada, "ROPE_NEIGHBOURS", ROPE_HALVES)
    assert not check_model(Settings(model=tiny_file, n_gpu_layers=0))
    assert "MISMATCH. Try --backend llama" in capsys.readouterr().out


def test_check_exits_non_zero_on_logits_that_are_not_finite(tmp_path):
    path = write_masked(
        tmp_path / "m.gguf", spoil=lambda name, v: "output_norm" in name and v.fill(np.nan)
    )
    result = run_command("check", "-m", path)
    assert (result.returncode, "MISMATCH" in result.stdout) == (1, True)
