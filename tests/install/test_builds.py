"""Which builds of llama.cpp a machine is offered."""

import pytest

from denoised.install.builds import builds_for
from denoised.install.machine import Machine, NvidiaDriver


def machine(tools="c++", *, cuda=None, cards=((8, 9),), system="Linux", is_x86=True, **gpus):
    nvidia = NvidiaDriver(cuda=cuda, capabilities=list(cards)) if cuda else None
    tools = frozenset(tools.split())
    return Machine(system=system, is_x86=is_x86, tools=tools, nvidia=nvidia, **gpus)


def names(builds):
    return [
        build.wheel or build.backend + (" with NVIDIA's packages" if build.cuda else "")
        for build in builds
    ]


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        (machine(), ["CPU"]),
        (machine("c++ nvcc"), ["CPU"]),
        (machine(""), ["cpu"]),
        (machine(system="Windows"), ["cpu"]),
        (machine(cuda=(13, 4)), ["cu132", "CUDA with NVIDIA's packages"]),
        (machine("c++ nvcc", cuda=(13, 1)), ["cu130", "CUDA"]),
        (machine("", cuda=(13, 0)), ["cu130", "cpu"]),
        (machine(cuda=(12, 8)), ["cu125", "CPU"]),
        (machine(cuda=(13, 0), cards=[(7, 0), (8, 9)]), ["cu125", "CPU"]),
        (machine(cuda=(12, 0)), ["cu118", "CPU"]),
        (machine(cuda=(12, 0), cards=[(9, 0)]), ["CPU"]),
        (machine(cuda=(12, 2), cards=[(5, 2)]), ["CPU"]),
        (machine("", cuda=(12, 2), system="Windows"), ["cu118", "cpu"]),
        (machine(cuda=(13, 0), is_x86=False), ["CUDA with NVIDIA's packages"]),
        (machine(cuda=(12, 4), has_vulkan_gpu=True), ["cu124", "vulkan", "CPU"]),
        (machine("c++ nvcc", cuda=(12, 4), has_vulkan_gpu=True), ["cu124", "CUDA"]),
        (
            machine("c++ glslc", has_amd_gpu=True, has_vulkan_gpu=True),
            ["rocm72", "vulkan", "VULKAN"],
        ),
        (machine("c++ hipconfig", has_amd_gpu=True), ["rocm72", "HIP"]),
        (machine("c++ glslc", has_vulkan_gpu=True), ["vulkan", "VULKAN"]),
        (machine(has_vulkan_gpu=True), ["vulkan", "CPU"]),
        (machine(system="Darwin", is_x86=False), ["metal", "METAL"]),
    ],
)
def test_a_wheel_that_fits_comes_before_a_compiler(host, expected):
    assert names(builds_for(host, "")) == expected


@pytest.mark.parametrize(
    ("cmake_args", "expected"),
    [
        ("-DGGML_VULKAN=on", ["VULKAN"]),
        ("-DGGML_CUDA=OFF -DGGML_HIP=1", ["HIP"]),
        ("-DGGML_CUDA=OFF", ["CPU"]),
        ("-DGGML_CUDA=ON", ["CUDA"]),
        ("-DGGML_RPC=ON", ["CUDA"]),  # a wheel would ignore it
    ],
)
def test_cmake_args_win(cmake_args, expected):
    assert names(builds_for(machine("c++ nvcc", cuda=(13, 0)), cmake_args)) == expected
