"""Makes NVIDIA's Python packages serve as CUDA's libraries, and as its toolkit."""

import ctypes
import re
from collections.abc import Iterator
from pathlib import Path

from denoised.install.machine import Version
from denoised.install.pip import SITE_PACKAGES, InstallFailed

LIBRARIES = "cudart,cublas"
TOOLKIT = "cudart,cublas,nvcc,crt,nvvm,cccl,nvml"

_LINKED = re.compile(r"lib(cudart|cublas|cublasLt)\.so\.[\d.]+|(cudart|cublas|cublasLt)64_\d+\.dll")


def requirement(cuda: Version, components: str) -> str:
    return f"cuda-toolkit[{components}]=={cuda[0]}.{cuda[1]}.*"


def link_libraries() -> None:
    """Links CUDA's libraries beside ggml's back end, where the loader looks for them."""
    folders = _ggml_folders()
    for library in _libraries_in(SITE_PACKAGES / "nvidia"):
        for folder in folders:
            link = folder / library.name
            link.unlink(missing_ok=True)
            link.hardlink_to(library)  # Windows allows no symbolic links by default


def unlink_libraries() -> None:
    """Removes those links, which pip does not know of, and which another build must not find."""
    for folder in _ggml_folders():
        for link in list(_libraries_in(folder)):
            link.unlink()


def toolkit_cmake_args(cuda: Version) -> list[str]:
    """Gives the packages the names that a linker needs, and returns how CMake finds them."""
    toolkit = SITE_PACKAGES / "nvidia" / f"cu{cuda[0]}"
    for library in list(_libraries_in(toolkit / "lib")):
        plain = library.with_name(library.name.partition(".")[0] + ".so")
        plain.unlink(missing_ok=True)
        plain.symlink_to(library.name)
    if not (toolkit / "lib64").exists():
        (toolkit / "lib64").symlink_to("lib")
    return [
        f"-DCUDAToolkit_ROOT={toolkit}",
        f"-DCMAKE_CUDA_COMPILER={toolkit / 'bin' / 'nvcc'}",
        f"-DCUDA_cuda_driver_LIBRARY={_driver_library()}",  # the packages have no stub for it
    ]


def _driver_library() -> str:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise InstallFailed("the driver's libcuda.so.1 cannot be loaded") from None
    mappings = Path("/proc/self/maps").read_text()
    return str(re.findall(r"/.*/libcuda\.so.*", mappings)[0])


def _ggml_folders() -> set[Path]:
    return {backend.parent for backend in SITE_PACKAGES.glob("llama_cpp*/**/*ggml-cuda*")}


def _libraries_in(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if _LINKED.fullmatch(path.name))
