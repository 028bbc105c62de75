"""Which builds of llama-cpp-python to try on a machine, the best first."""

import re
from dataclasses import dataclass, replace

from denoised.install.machine import Machine, NvidiaDriver, Version

CPU = "CPU"

# The CUDA versions that llama-cpp-python's makers publish wheels for, the newest first.
_CUDA_WHEELS = ((13, 2), (13, 0), (12, 5), (12, 4), (12, 3), (12, 2), (12, 1), (11, 8))
_NOT_ON_WINDOWS = ((12, 3), (12, 2), (12, 1))
_OLDEST_CARD = {13: (7, 5), 12: (6, 0), 11: (6, 0)}  # by CUDA's major version
_NEWEST_CARD_OF_CUDA_11 = (8, 9)
_BACKEND_FLAG = re.compile(r"GGML_(CUDA|HIP|VULKAN|SYCL|METAL)(?::BOOL)?=(\w*)")
_TRUE = ("ON", "1", "TRUE", "YES")


@dataclass(frozen=True, kw_only=True)
class Build:
    backend: str  # as in ggml's CMake options, or CPU
    reason: str
    wheel: str | None = None  # its folder in the makers' index. Without one, it is compiled
    cuda: Version | None = None  # the version of NVIDIA's Python packages that it needs
    cmake_args: tuple[str, ...] = ()
    must_see_gpu: bool = True

    @property
    def target(self) -> str:
        return "the CPU" if self.backend == CPU else self.backend

    def __str__(self) -> str:
        if self.wheel:
            return f"the ready-made {self.wheel} wheel of llama.cpp, as {self.reason}"
        nvcc = " with nvcc from NVIDIA's Python packages" if self.cuda else ""
        return f"llama.cpp compiled for {self.target}{nvcc}, as {self.reason}"


def builds_for(machine: Machine, cmake_args: str) -> list[Build]:
    """A choice in CMAKE_ARGS wins. Nothing comes after a compiled build."""
    switches = _BACKEND_FLAG.findall(cmake_args)
    for backend, value in switches:
        if value.upper() in _TRUE:
            return [Build(backend=backend, reason="CMAKE_ARGS asks for it", must_see_gpu=False)]
    if switches:
        return [_for_cpu(machine, "CMAKE_ARGS turns the GPU off")]
    if machine.system == "Darwin" and not machine.is_x86:
        return _for_apple_silicon(machine)
    if not (machine.nvidia or machine.has_amd_gpu or machine.has_vulkan_gpu):
        return [_for_cpu(machine, "no GPU was found")]
    wheels: list[Build] = []
    for build in _for_gpu(machine):
        if not build.wheel:
            # A wheel would ignore the user's options for ggml.
            return [build] if "GGML_" in cmake_args else [*wheels, build]
        wheels.append(build)
    return [*wheels, _for_cpu(machine, "no wheel works on this GPU, and it has no toolkit")]


def _for_cpu(machine: Machine, reason: str) -> Build:
    if machine.system == "Windows":  # a compiler on its PATH is rarely the one that CMake needs
        reason += ", and this is Windows"
    elif "c++" in machine.tools:
        return Build(backend=CPU, reason=reason, must_see_gpu=False)
    else:
        reason += ", and there is no C++ compiler"
    return Build(backend=CPU, reason=reason, wheel="cpu", must_see_gpu=False)


def _for_apple_silicon(machine: Machine) -> list[Build]:
    # A virtual Mac may show no GPU, and the same build runs on its CPU.
    compiled = Build(backend="METAL", reason="this is a Mac", must_see_gpu=False)
    wheel = replace(compiled, wheel="metal")
    return [wheel, compiled] if "c++" in machine.tools else [wheel]


def _for_gpu(machine: Machine) -> list[Build]:
    builds = _for_nvidia(machine, machine.nvidia) if machine.nvidia else []
    if machine.has_amd_gpu:
        builds += _wheel_then_source(
            machine, "HIP", wheel="rocm72", tool="hipconfig", maker="an AMD"
        )
    if machine.has_vulkan_gpu:
        builds += _wheel_then_source(
            machine, "VULKAN", wheel="vulkan", tool="glslc", maker="a Vulkan"
        )
    return builds


def _wheel_then_source(
    machine: Machine, backend: str, *, wheel: str, tool: str, maker: str
) -> list[Build]:
    reason = f"there is {maker} GPU"
    builds = [Build(backend=backend, reason=reason, wheel=wheel)] if machine.is_x86 else []
    if {"c++", tool} <= machine.tools:
        builds.append(Build(backend=backend, reason=reason))
    return builds


def _for_nvidia(machine: Machine, driver: NvidiaDriver) -> list[Build]:
    reason = f"there is an NVIDIA GPU whose driver runs CUDA {driver.cuda[0]}.{driver.cuda[1]}"
    cuda = next((cuda for cuda in _CUDA_WHEELS if _fits(cuda, machine, driver)), None)
    builds = []
    if cuda and machine.is_x86:
        builds.append(
            Build(backend="CUDA", reason=reason, wheel=f"cu{cuda[0]}{cuda[1]}", cuda=cuda)
        )
    if {"c++", "nvcc"} <= machine.tools:
        builds.append(Build(backend="CUDA", reason=reason))
    # NVIDIA's packages have had nvcc since CUDA 13.
    elif "c++" in machine.tools and machine.system == "Linux" and cuda and cuda >= (13, 0):
        cards = ";".join(sorted({f"{major}{minor}" for major, minor in driver.capabilities}))
        cmake_args = (f"-DCMAKE_CUDA_ARCHITECTURES={cards}",)
        builds.append(Build(backend="CUDA", reason=reason, cuda=cuda, cmake_args=cmake_args))
    return builds


def _fits(cuda: Version, machine: Machine, driver: NvidiaDriver) -> bool:
    if cuda > driver.cuda or (machine.system == "Windows" and cuda in _NOT_ON_WINDOWS):
        return False
    if cuda[0] == 11 and max(driver.capabilities) > _NEWEST_CARD_OF_CUDA_11:
        return False
    return min(driver.capabilities) >= _OLDEST_CARD[cuda[0]]
