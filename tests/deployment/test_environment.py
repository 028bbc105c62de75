"""What scripts/environment builds. pip and the GPU's tools are stand-ins."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NVIDIA = {"nvidia-smi": "GPU 0: NVIDIA L4", "nvcc": ""}
AMD = {"rocminfo": "  Device Type:             GPU", "hipconfig": ""}
VULKAN = {"vulkaninfo": "deviceType = PHYSICAL_DEVICE_TYPE_DISCRETE_GPU", "glslc": ""}


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def builds(tmp_path):
    """Runs the script on a host with these tools, and gives CMAKE_ARGS of each forced build."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "src").symlink_to(ROOT / "src")
    calls = tmp_path / "calls"
    program(tmp_path / ".venv/bin/pip", f'echo "$* | $CMAKE_ARGS" >>{calls}')

    def run(tools, cmake_args=""):
        calls.write_text("")
        for name, output in ({"nvidia-smi": "", "rocminfo": "", "vulkaninfo": ""} | tools).items():
            program(tmp_path / "bin" / name, f"echo '{output}'")
        env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "CMAKE_ARGS": cmake_args}
        subprocess.run([tmp_path / "scripts/environment"], env=env, check=True, capture_output=True)
        forced = (line for line in calls.read_text().splitlines() if "--no-cache-dir" in line)
        return [line.split("|")[1].split()[1] for line in forced]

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
