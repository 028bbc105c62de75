"""Installs the first build of llama-cpp-python that works."""

import os
import shlex
from importlib import metadata
from pathlib import Path

from denoised.install import cuda
from denoised.install.builds import CPU, Build
from denoised.install.machine import tools_path
from denoised.install.pip import InstallFailed, Pip, say
from denoised.install.probe import fault_of

_PACKAGE = "llama-cpp-python"
_LEAN_BUILD = Path(__file__).with_name("lean_llama.cmake")


def install_llama(pip: Pip, builds: list[Build], wheels: str) -> None:
    """Keeps a build that is installed already, if it is of the right version and works."""
    for build in builds:
        if _installed_pin() == _pin() and not fault_of(build):
            target = "the GPU" if build.must_see_gpu else build.target
            say(f"Keeping the installed llama.cpp for {target}, as {build.reason}.")
            return
        say(f"Installing {build}.")
        try:
            _install(pip, build, wheels)
            return
        except InstallFailed as failure:
            if build is builds[-1]:
                raise InstallFailed(f"{failure}. {_cure(build)}") from None
            say(f"That did not work: {failure}.")


def _install(pip: Pip, build: Build, wheels: str) -> None:
    replacing = ["--force-reinstall", "--no-deps", _pin()]
    if build.cuda and not build.wheel:
        pip.install(cuda.requirement(build.cuda, cuda.TOOLKIT))
    cuda.unlink_libraries()
    if build.wheel:
        index = f"{wheels.rstrip('/')}/{build.wheel}"
        pip.install(*replacing, "--only-binary", _PACKAGE, "--index-url", index)
        if build.cuda:
            pip.install(cuda.requirement(build.cuda, cuda.LIBRARIES))
    else:
        # pip's cache does not tell builds apart, so it serves only a first build for the CPU.
        variables = _build_variables(build)
        if build.backend == CPU and _installed_pin() != _pin():
            pip.install(*replacing, variables=variables)
            if not (fault := fault_of(build)):
                return
            say(f"Trying again without pip's cache, as {fault}.")
        pip.install(*replacing, "--no-cache-dir", variables=variables)
    if build.cuda:
        cuda.link_libraries()
    if fault := fault_of(build):
        if build.wheel:  # it must not stay as the build for the CPU, as it lacks AVX2
            cuda.unlink_libraries()
            pip.uninstall(_PACKAGE)
        raise InstallFailed(fault)


def _build_variables(build: Build) -> dict[str, str]:
    arguments = [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={_LEAN_BUILD.as_posix()}", *build.cmake_args]
    if build.backend != CPU:
        arguments.append(f"-DGGML_{build.backend}=ON")
    if build.cuda:
        arguments += cuda.toolkit_cmake_args(build.cuda)
    own = os.environ.get("CMAKE_ARGS", "")
    return {"CMAKE_ARGS": f"{shlex.join(arguments)} {own}", "PATH": tools_path()}


def _cure(build: Build) -> str:
    if build.wheel:
        return "Check the network, or install a C++ compiler"
    if build.backend != CPU:
        return (
            f"Mend the GPU's toolkit, or set CMAKE_ARGS=-DGGML_{build.backend}=OFF to use the CPU"
        )
    return "Check the network and the compiler"


def _pin() -> str:
    (pin,) = (line for line in metadata.requires("denoised") or [] if line.startswith(_PACKAGE))
    return pin


def _installed_pin() -> str | None:
    try:
        return f"{_PACKAGE}=={metadata.version(_PACKAGE)}"
    except metadata.PackageNotFoundError:
        return None
