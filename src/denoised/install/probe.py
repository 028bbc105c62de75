"""Tries the installed llama.cpp in a process of its own, as a broken one can crash."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from denoised.host.system import cards_are_hidden
from denoised.install.builds import CPU, Build
from denoised.install.pip import SITE_PACKAGES

_FOLDER = SITE_PACKAGES / "llama_cpp" / "lib"
_GPU_BACKENDS = ["CUDA", "HIP", "VULKAN", "SYCL"]
_NO_GPU = 3  # an exit status
_LIBRARY = {"darwin": "libllama.dylib", "win32": "llama.dll"}.get(sys.platform, "libllama.so")


def fault_of(build: Build) -> str | None:
    """Says why the installed llama.cpp cannot serve as this build, or returns None if it can."""
    # Unless the user has named a back end, any one that sees the GPU will do.
    backends = _GPU_BACKENDS if build.must_see_gpu else [build.backend]
    if build.backend != CPU and not any(map(_has_backend, backends)):
        return f"it has no {build.backend} back end"
    if not any(_FOLDER.glob("*mtmd*")):
        return "it has no libmtmd, which reads images"
    tried = subprocess.run([sys.executable, "-m", __name__], capture_output=True, errors="replace")
    if tried.returncode == _NO_GPU:
        return "it does not see the GPU" if build.must_see_gpu and not cards_are_hidden() else None
    if tried.returncode:
        lines = tried.stderr.strip().splitlines()
        return f"it does not load ({lines[-1] if lines else f'exit status {tried.returncode}'})"
    return None


def _has_backend(backend: str) -> bool:
    return any(_FOLDER.glob(f"*ggml-{backend.lower()}*"))


def _load() -> int:
    if sys.platform == "win32":  # llama-cpp-python adds the same folders
        for toolkit in filter(None, map(os.environ.get, ("CUDA_PATH", "HIP_PATH"))):
            os.add_dll_directory(str(Path(toolkit, "bin")))
    llama = ctypes.CDLL(str(_FOLDER / _LIBRARY))
    llama.llama_supports_gpu_offload.restype = ctypes.c_bool
    return 0 if llama.llama_supports_gpu_offload() else _NO_GPU


if __name__ == "__main__":
    sys.exit(_load())
