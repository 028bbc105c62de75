"""The installer, with real pip, a local folder of tiny packages, and a fake driver."""

import os
import shutil
import subprocess
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pip
import pytest

import denoised

pytestmark = pytest.mark.slow  # each test runs pip several times

LLAMA = "llama_cpp_python"
# A source archive's build back end. It hands over a ready-made wheel.
BACKEND = """
import os, shutil

def build_wheel(folder, *_, **__):
    with open(os.environ["BUILD_LOG"], "a") as log:
        print(os.environ["CMAKE_ARGS"], file=log)
    for step in range(1, 141):
        print(f"[{step}/140] c++ -c a.cpp")
    if failure := os.environ.get("BUILD_FAILURE"):
        raise SystemExit(failure)
    wheel = os.environ.get("BUILD_RESULT", "llama_cpp_python-1.0-py3-none-any.whl")
    return os.path.basename(shutil.copy(wheel, folder))
"""


def library(folder, name, code, *needed):
    command = ["cc", "-shared", "-fPIC", "-o", folder / name, f"-Wl,-soname,{name},-rpath,$ORIGIN"]
    command += ["-xc", "-", "-xnone", *(folder / other for other in needed)]
    subprocess.run(command, input=code, text=True, check=True)
    return (folder / name).read_bytes()


def write_metadata(write, name, version, *fields):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields]
    write(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))


def listed(index, package):
    folder = index / package.replace("_", "-")
    folder.mkdir(parents=True)
    return folder


def write_wheel(index, name, files, version="1.0", fields=()):
    path = listed(index, name) / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        write_metadata(wheel.writestr, name, version, *fields)
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        wheel.writestr(f"{info}/RECORD", "")
        for member, content in files.items():
            wheel.writestr(member, content)
    link_to(path)
    return path


def link_to(package):
    package.with_name("index.html").write_text(f'<a href="{package.name}">{package.name}</a>')


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    """`pypi` has the source archive and CUDA's libraries, and `wheels` the makers' wheels."""
    root = tmp_path_factory.mktemp("indexes")
    on_cpu = library(root, "libllama.so", "char llama_supports_gpu_offload() { return 0; }")
    usual = {"llama_cpp/lib/libllama.so": on_cpu, "llama_cpp/lib/libmtmd.so": b""}
    cpu_wheel = write_wheel(root / "wheels/cpu", LLAMA, usual)
    sees_card = '#include <stdlib.h>\nchar sees_card() { return !getenv("NO_CARD"); }'
    runtime = library(root, "libcudart.so.12", sees_card)
    asks_cuda = "char sees_card(); char llama_supports_gpu_offload() { return sees_card(); }"
    on_cuda = usual | {
        "llama_cpp/lib/libllama.so": library(root, "libllama.so", asks_cuda, "libcudart.so.12"),
        "llama_cpp/lib/libggml-cuda.so": b"",
    }
    write_wheel(root / "wheels/cu124", LLAMA, on_cuda)
    write_wheel(root / "wheels/cu125", LLAMA, on_cuda | {"llama_cpp/lib/libllama.so": b"broken"})
    toolkit = {"nvidia/cuda_runtime/lib/libcudart.so.12": runtime}
    extras = ["Provides-Extra: cudart", "Provides-Extra: cublas"]
    for version in "12.5.1", "12.4.1":
        built = write_wheel(root / version, "cuda_toolkit", toolkit, version, extras)
        shutil.copy(built, root)  # which pip is told to look in
    write_wheel(root / "pypi", "dependency", {"dependency.py": ""})

    source = root / f"{LLAMA}-1.0"
    source.mkdir()
    shutil.copy(cpu_wheel, source)
    (source / "backend.py").write_text(BACKEND)
    (source / "pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
    )
    archive = listed(root / "pypi", LLAMA) / f"{source.name}.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(source, source.name)
    link_to(archive)
    return root


class Host:
    """A virtual environment with nothing but pip and denoised, and a PATH of its own."""

    def __init__(self, folder, indexes):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.indexes = indexes
        self.site = Path(sysconfig.get_path("platlib", "venv", {"platbase": folder}))
        for package in pip, denoised:
            (self.site / package.__name__).symlink_to(Path(package.__file__).parent)
        (self.site / "denoised-1.0+local.dist-info").mkdir()
        needs = ["Requires-Dist: llama-cpp-python==1.0", "Requires-Dist: dependency"]
        write_metadata(self._write, "denoised", "1.0+local", *needs)
        # The installer must find no real toolkit in its usual folders.
        hide = "from denoised.install import machine; machine._TOOLKIT_FOLDERS = ()"
        self._write("sitecustomize.py", hide)
        self.build_log = folder / "builds"
        self.build_log.touch()

    def _write(self, name, text):
        (self.site / name).write_text(text)

    def add_tool(self, name, body=""):
        path = self.folder / "bin" / name
        path.touch(0o755)
        path.write_text(f"#!/bin/sh\n{body}\n")

    def add_driver(self, cuda):
        header = f"| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: {cuda} |"
        self.add_tool("nvidia-smi", f'[ $# = 0 ] && echo "{header}" || echo 8.9')

    def install(self, **variables):
        """Returns the exit status, and the lines that are not about progress."""
        wheels = (self.indexes / "wheels").as_uri()
        command = [self.folder / "bin/python", "-m", "denoised.install", "--wheels", wheels]
        env = {
            "PATH": str(self.folder / "bin"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": (self.indexes / "pypi").as_uri(),
            "PIP_FIND_LINKS": str(self.indexes),
            "PIP_CACHE_DIR": str(self.folder / "cache"),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "BUILD_LOG": str(self.build_log),
        }
        done = subprocess.run(command, env=env | variables, capture_output=True, text=True)
        lines = done.stderr.splitlines()
        self.progress = [line for line in lines if line.startswith("Compiling")]
        return done.returncode, [line for line in lines if line not in self.progress]

    def libraries(self):
        return sorted(path.name for path in (self.site / "llama_cpp/lib").iterdir())


@pytest.fixture
def host(tmp_path, indexes):
    return Host(tmp_path, indexes)


def keeps(outcome, target):
    status, (line,) = outcome
    return status == 0 and line.startswith(f"Keeping the installed llama.cpp for {target},")


def test_a_plain_linux_machine_compiles_once_and_never_asks_for_a_wheel(host):
    host.add_tool("c++")
    assert host.install() == (
        0,
        ["Installing llama.cpp compiled for the CPU, as no GPU was found."],
    )
    assert host.progress == [f"Compiling llama.cpp: {tenth}0%" for tenth in range(1, 11)]
    assert str(host.indexes / "wheels") not in (host.folder / "denoised-install.log").read_text()
    assert (host.site / "dependency.py").exists()
    assert keeps(host.install(), "the CPU")
    (cmake_args,) = host.build_log.read_text().splitlines()
    assert cmake_args.strip().endswith("lean_llama.cmake")


def test_a_build_in_pips_cache_that_does_not_work_is_compiled_again(host, tmp_path):
    host.add_tool("c++")
    with zipfile.ZipFile(next(host.indexes.glob("wheels/cpu/*/*.whl"))) as wheel:
        library = {"llama_cpp/lib/libllama.so": wheel.read("llama_cpp/lib/libllama.so")}
    without_images = write_wheel(tmp_path / "other", LLAMA, library)
    assert host.install(BUILD_RESULT=str(without_images))[0] == 1
    for installed in host.site.glob("llama_cpp*"):  # as in a new environment
        shutil.rmtree(installed)
    status, (_, again) = host.install()
    assert (status, "without pip's cache, as it has no libmtmd" in again) == (0, True)


def test_without_a_compiler_it_takes_the_wheel_and_replaces_a_damaged_one(host):
    status, (line,) = host.install()
    assert (status, "ready-made cpu wheel" in line, "no C++ compiler" in line) == (0, True, True)
    (host.site / "llama_cpp/lib/libllama.so").write_text("damaged")
    assert host.install() == (0, [line])
    assert host.build_log.read_text() == ""


def test_a_new_card_gets_its_wheel_with_cudas_libraries(host):
    host.add_tool("c++")
    host.install()
    host.add_driver("12.4")
    status, (line,) = host.install()
    assert (status, "cu124 wheel" in line, "driver runs CUDA 12.4" in line) == (0, True, True)
    assert host.libraries() == ["libcudart.so.12", "libggml-cuda.so", "libllama.so", "libmtmd.so"]
    assert keeps(host.install(), "the GPU")
    assert keeps(host.install(NO_CARD="1", CUDA_VISIBLE_DEVICES=""), "the GPU")


def test_a_working_build_for_another_back_end_is_kept(host):
    host.add_driver("12.4")
    host.install()
    libraries = host.site / "llama_cpp/lib"
    (libraries / "libggml-cuda.so").rename(libraries / "libggml-vulkan.so")
    assert keeps(host.install(), "the GPU")


@pytest.mark.parametrize(
    ("cuda", "variables", "fault"),
    [
        ("12.4", {"NO_CARD": "1"}, "it does not see the GPU"),
        ("12.5", {}, "it does not load"),
        ("12.3", {}, "could not be downloaded"),
    ],
)
def test_a_wheel_that_does_not_work_gives_way(host, cuda, variables, fault):
    host.add_tool("c++")
    host.add_driver(cuda)
    status, (_, failure, chosen) = host.install(**variables)
    assert (status, fault in failure, "compiled for the CPU" in chosen) == (0, True, True)
    assert host.libraries() == ["libllama.so", "libmtmd.so"]


def test_with_a_toolkit_it_compiles_for_the_card_and_does_not_settle_for_the_cpu(host):
    host.add_tool("c++")
    host.add_tool("nvcc")
    host.add_driver("12.3")
    status, lines = host.install()  # the stand-in's build has no CUDA back end
    assert "-DGGML_CUDA=ON" in host.build_log.read_text()
    assert (status, "CMAKE_ARGS=-DGGML_CUDA=OFF" in lines[-1]) == (1, True)
    assert keeps(host.install(CMAKE_ARGS="-DGGML_CUDA=OFF"), "the CPU")


@pytest.mark.parametrize(
    ("output", "cure"),
    [
        ("No space left on device", "room both there and in the temporary folder"),
        ("No CMAKE_CXX_COMPILER could be found.", "build-essential"),
        ("ninja: build stopped", "denoised-install.log has pip's output"),
    ],
)
def test_a_failed_build_gets_one_line_and_the_next_run_recovers(host, output, cure):
    host.add_tool("c++")
    status, (_, line) = host.install(BUILD_FAILURE=output)
    assert (status, cure in line) == (1, True)
    assert output in (host.folder / "denoised-install.log").read_text()
    assert host.install()[0] == 0
