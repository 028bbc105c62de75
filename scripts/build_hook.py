"""Compiles the CPU kernels when the package is built. Without a compiler, the build goes on."""

import os
import platform
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = Path("src/denoised/runtime/kernels")
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512vnni"]
FLAGS = {"avx2": _AVX2, "avx512": _AVX512}
_COMMON = [
    "-std=c++17",
    "-O3",
    "-ffp-contract=off",  # so that every copy of a loop rounds alike
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-trapping-math",
]
_FOR_WINDOWS = [
    "-D_USE_MATH_DEFINES",
    "-static",  # Python does not look for MinGW's libraries in PATH
    "-Wa,-muse-unaligned-vector-move",  # GCC does not align the stack for AVX there
]


def compile_kernels(name: str, source: Path, library: Path, *more: str) -> None:
    unfinished = library.with_suffix(".partial")  # a running server may have the old one mapped
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = [*_COMMON, *FLAGS[name], "-shared", "-fPIC", "-fvisibility=hidden", *more]
    if library.suffix == ".dll":
        flags += _FOR_WINDOWS
    subprocess.run([*compiler, *flags, source, "-o", unfinished], check=True)
    unfinished.replace(library)


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if platform.machine() not in ("x86_64", "AMD64"):
            return
        with ThreadPoolExecutor() as threads:
            libraries = [library for library in threads.map(self._build, FLAGS) if library]
        if libraries:
            build_data["artifacts"] += [f"/{KERNELS / library.name}" for library in libraries]
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{system}"}

    def _build(self, name: str) -> Path | None:
        folder = Path(self.root) / KERNELS
        library = folder / (f"lib{name}.dll" if os.name == "nt" else f"lib{name}.so")
        library.unlink(missing_ok=True)
        try:
            compile_kernels(name, folder / "library.cpp", library)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The {name} kernels were not built: {error}")
            return None
        return library
