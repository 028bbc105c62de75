"""When scripts/environment installs again. The environment's Python is a stand-in."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KERNEL = "src/denoised/runtime/kernels/attention/a.h"
PACKAGE = "pip"
DEPENDENCIES = "denoised.install"


@pytest.fixture
def set_up(tmp_path):
    """Runs the script, and gives its exit status and the modules that it ran to install."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / KERNEL).parent.mkdir(parents=True)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/pip").touch(0o755)
    calls = tmp_path / "calls"

    def run(*extras, builds="for the CPU", failing="nothing"):
        calls.write_text("")
        python = tmp_path / ".venv/bin/python"
        python.touch(0o755)
        python.write_text(
            f'#!/bin/sh\n[ "$3" = --dry-run ] && exec echo {builds}\n'
            f'echo "$2" >>{calls}\n[ "$2" != {failing} ]\n'
        )
        status = subprocess.call([sys.executable, tmp_path / "scripts/environment", *extras])
        return status, calls.read_text().split()

    return run


def test_it_installs_again_only_what_has_changed(set_up, tmp_path):
    assert set_up("dev", "ray") == (0, [PACKAGE, DEPENDENCIES])
    assert set_up("dev") == set_up() == (0, [])
    assert set_up("plot") == (0, [DEPENDENCIES])
    assert set_up(builds="for CUDA") == (0, [DEPENDENCIES])
    (tmp_path / KERNEL).write_text("new")
    assert set_up(builds="for CUDA") == (0, [PACKAGE, DEPENDENCIES])


def test_the_next_run_goes_on_after_a_failure(set_up):
    assert set_up(failing=PACKAGE) == (1, [PACKAGE])
    assert set_up(failing=DEPENDENCIES) == (1, [PACKAGE, DEPENDENCIES])
    assert set_up() == (0, [DEPENDENCIES])
