"""The package works away from the checkout. The dependencies are borrowed, as they take minutes."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import denoised
from denoised.runtime import kernels

ROOT = Path(__file__).parent.parent


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src", folder / "src")
    (folder / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/build_hook.py", folder / "scripts")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "commit",
        "-m",
        "-",
        cwd=folder,
    )
    return folder


@pytest.mark.parametrize("source", ["wheel", "git", "git, with no compiler"])
def test_an_installed_package_serves(serve, tmp_path, repository, source, monkeypatch):
    if not (has_compiler := "no compiler" not in source):
        monkeypatch.setenv("CXX", "no-such-compiler")
    pip, options = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation"]
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", *options, "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("*.whl")
    run(*pip, "install", *options, "--target", target := tmp_path / "site", requirement)
    # -S keeps the editable install of the checkout out of the path.
    command = [sys.executable, "-S", target / "bin" / "denoised"]
    env = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    server = serve(model=None, command=command, env=env)
    assert server.chat(max_tokens=2, regex="a+").status_code == 200
    has_kernels = has_compiler and bool(kernels.available())
    assert ("with our avx" in server.log) == has_kernels != ("ggml's CPU kernels" in server.log)
    assert server.http.get("/page/main.js").status_code == 200


def test_the_python_api_is_the_version_alone():
    assert denoised.__all__ == ["__version__"]
