"""The package works away from the checkout. The dependencies are borrowed, as they take minutes."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from packaging.version import Version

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
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", ".gitattributes"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    commit(folder, "2027-01-02T03:04:05Z")
    return folder


def commit(folder, date):
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    run("git", "add", ".", cwd=folder)
    command = ["git", *author, "commit", "--allow-empty", "-m", "-"]
    subprocess.run(command, cwd=folder, check=True, env=os.environ | {"GIT_COMMITTER_DATE": date})


@pytest.mark.slow
def test_each_commit_has_a_higher_version_however_its_source_arrives(repository, tmp_path):
    def version(folder):
        return Version(run(sys.executable, "-m", "hatchling", "version", cwd=folder))

    run("git", "clone", repository, clone := tmp_path / "clone")
    first = version(clone)
    commit(clone, "2027-01-02T03:04:06Z")
    digest = run("git", "rev-parse", "HEAD", cwd=clone)[:8]
    assert (
        Version("0.1.0") < first < version(clone) == Version(f"0.1.0.post20270102030406+g{digest}")
    )
    run("git", "clone", "--depth", "1", clone.as_uri(), tmp_path / "shallow")
    run("git", "archive", "--output", tmp_path / "source.zip", "HEAD", cwd=clone)
    shutil.unpack_archive(tmp_path / "source.zip", tmp_path / "archive")
    assert version(tmp_path / "shallow") == version(tmp_path / "archive") == version(clone)


@pytest.mark.slow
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
    told = subprocess.run([*command, "--version"], env=env, capture_output=True, text=True).stdout
    assert told.startswith("denoised 0.1.0.post20270102030405+g")
    server = serve(model=None, command=command, env=env)
    assert server.chat(max_tokens=2, regex="a+").status_code == 200
    has_kernels = has_compiler and bool(kernels.available())
    assert ("with our avx" in server.log) == has_kernels != ("ggml's CPU kernels" in server.log)
    assert server.http.get("/page/main.js").status_code == 200


def test_the_python_api_is_the_version_alone():
    assert denoised.__all__ == ["__version__"]
