"""What scripts/environment builds. pip and the GPU's tools are stand-ins."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NO_GPU = {"nvidia-smi": "", "rocminfo": "", "vulkaninfo": ""}
NVIDIA = {"nvidia-smi": "GPU 0: NVIDIA L4", "nvcc": ""}
AMD = {"rocminfo": "  Device Type:             GPU", "hipconfig": ""}
VULKAN = {"vulkaninfo": "deviceType = PHYSICAL_DEVICE_TYPE_DISCRETE_GPU", "glslc": ""}


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def set_up(tmp_path):
    """Runs the script on a host with these tools, and with a pip that runs these commands."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "src").symlink_to(ROOT / "src")

    def run(*extras, pip, tools=None, cmake_args=""):
        program(tmp_path / ".venv/bin/pip", pip)
        for name, output in (NO_GPU | (tools or {})).items():
            program(tmp_path / "bin" / name, f"echo '{output}'")
        env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "CMAKE_ARGS": cmake_args}
        command = [tmp_path / "scripts/environment", *extras]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


@pytest.fixture
def builds(set_up, tmp_path):
    """Gives the first of CMAKE_ARGS for each forced build."""
    calls = tmp_path / "calls"

    def run(tools, cmake_args=""):
        calls.write_text("")
        pip = f'echo "$* | $CMAKE_ARGS" >>{calls}'
        set_up(pip=pip, tools=tools, cmake_args=cmake_args).check_returncode()
        forced = (line for line in calls.read_text().splitlines() if "--no-cache-dir" in line)
        return [line.split("|")[1].split()[0] for line in forced]

    return run


@pytest.mark.parametrize(
    ("tools", "cmake_args", "expected"),
    [
        ({}, "", []),
        ({"nvidia-smi": "No devices were found", "nvcc": ""}, "", []),
        (NVIDIA | VULKAN, "", ["-DGGML_CUDA=ON"]),
        (AMD, "", ["-DGGML_HIP=ON"]),
        (VULKAN, "", ["-DGGML_VULKAN=ON"]),
        (NVIDIA, "-DGGML_VULKAN=on", ["-DGGML_VULKAN=ON"]),
        (NVIDIA, "-DGGML_CUDA=OFF", []),
    ],
)
def test_it_builds_for_the_gpu_that_it_finds_unless_told_otherwise(
    builds, tools, cmake_args, expected
):
    assert builds(tools, cmake_args) == expected


def test_a_build_for_the_cpu_is_replaced_once(builds, tmp_path):
    assert builds({}) == []
    assert builds(NVIDIA) == ["-DGGML_CUDA=ON"]
    program(tmp_path / ".venv/lib/python3.12/site-packages/llama_cpp/lib/libggml-cuda.so", "")
    assert builds(NVIDIA) == []


def test_all_extras_are_installed_in_one_call_and_only_once(set_up, tmp_path):
    pip = f'echo "$*" >>{tmp_path}/calls'
    for extras in (["dev", "ray"], ["dev"], []):
        set_up(*extras, pip=pip).check_returncode()
    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert call.endswith(f"--editable {tmp_path}[dev,ray]")


def test_a_build_shows_its_progress(set_up):
    done = set_up(pip='for step in $(seq 140); do echo "  [$step/140] c++ -c a.cpp"; done')
    assert done.stderr.splitlines()[1:] == [f"Compiling llama.cpp: {n}0%" for n in range(1, 11)]


@pytest.mark.parametrize(
    ("output", "advice"),
    [
        ("OSError: [Errno 28] No space left on device", "A disk is full"),
        (
            "CMake Error at CMakeLists.txt:3 (project):\nNo CMAKE_CXX_COMPILER could be found.",
            "Install a C++ compiler",
        ),
        ("cmake -DCMAKE_C_COMPILER=gcc\nninja: build stopped", "its last lines"),
    ],
)
def test_a_failure_gets_one_line_and_the_next_run_tries_again(set_up, tmp_path, output, advice):
    failed = set_up(pip=f"echo '{output}'; exit 1")
    _, line = failed.stderr.splitlines()
    assert (failed.returncode, advice in line) == (1, True)
    assert (tmp_path / ".venv/install.log").read_text() == f"{output}\n"
    assert "Setting up" in set_up(pip="").stderr
