"""What this machine has: a GPU with its driver, and compilers."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass

from denoised.host.system import is_x86

Version = tuple[int, ...]

_TOOLKIT_FOLDERS = ("/usr/local/cuda/bin", "/opt/rocm/bin")
_PATIENCE_SECONDS = 30  # a driver's tool can hang


@dataclass(frozen=True, kw_only=True)
class NvidiaDriver:
    cuda: Version  # the newest CUDA that it runs
    capabilities: list[Version]  # the compute capability of each card


@dataclass(frozen=True, kw_only=True)
class Machine:
    system: str  # Linux, Darwin or Windows
    is_x86: bool
    tools: frozenset[str]  # those of c++, nvcc, hipconfig and glslc that it has
    nvidia: NvidiaDriver | None = None
    has_amd_gpu: bool = False
    has_vulkan_gpu: bool = False


def tools_path() -> str:
    """Returns PATH with the folders in which the GPU toolkits install themselves."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), *_TOOLKIT_FOLDERS])


def this_machine() -> Machine:
    tools = {tool for tool in ("nvcc", "hipconfig", "glslc") if _find(tool)}
    if os.environ.get("CXX") or any(map(_find, ("c++", "g++", "clang++", "cl"))):
        tools.add("c++")
    return Machine(
        system=platform.system(),
        is_x86=is_x86(),
        tools=frozenset(tools),
        nvidia=_nvidia_driver(),
        has_amd_gpu=bool(re.search(r"Device Type: +GPU", _output("rocminfo"))),
        has_vulkan_gpu="DISCRETE_GPU" in _output("vulkaninfo", "--summary"),
    )


def _nvidia_driver() -> NvidiaDriver | None:
    cards = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    capabilities = [_version(text) for text in re.findall(r"^\d+\.\d+", cards, re.MULTILINE)]
    cuda = re.search(r"CUDA (?:UMD )?Version *: *(\d+\.\d+)", _output("nvidia-smi"))
    if not (capabilities and cuda):
        return None
    return NvidiaDriver(cuda=_version(cuda[1]), capabilities=capabilities)


def _version(text: str) -> Version:
    return tuple(int(number) for number in text.split("."))


def _find(tool: str) -> str | None:
    return shutil.which(tool, path=tools_path())


def _output(tool: str, *arguments: str) -> str:
    """Returns what a tool prints, or nothing if it is absent or fails."""
    try:
        return subprocess.check_output(
            [_find(tool) or tool, *arguments],
            stderr=subprocess.DEVNULL,
            timeout=_PATIENCE_SECONDS,
            errors="replace",
        )
    except (OSError, subprocess.SubprocessError):
        return ""
