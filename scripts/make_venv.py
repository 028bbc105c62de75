"""Makes .venv, or brings it up to date. An older Python can run this, and looks for a newer one."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")
_INSTALLER = [PYTHON, "-m", "denoised.install"]


def set_up(extras: list[str]) -> None:
    if not shutil.which("pip", path=PROGRAMS):
        _run([_new_enough_python(), "-m", "venv", VENV], "Install Debian's python3-venv")
    source = _source_digest()
    if not _is_stamped("package", source):
        print(f"Setting up {VENV}. The first time, this takes minutes.", file=sys.stderr)
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", "--editable", ROOT]
        _run(pip, "Check the network and the disk")
        _stamp("package", source)
    # A new card or driver changes the builds to try.
    wanted = source + subprocess.check_output([*_INSTALLER, "--dry-run"], text=True)
    names = [f"dependencies-{extra}" for extra in ["", *extras]]
    if not all(_is_stamped(name, wanted) for name in names):
        if subprocess.call([*_INSTALLER, *extras]):
            sys.exit(1)  # it has said why
        for name in names:
            _stamp(name, wanted)


def _new_enough_python() -> str:
    check = "import sys; sys.exit(sys.version_info < (3, 11))"
    for name in os.environ.get("PYTHON"), sys.executable, "python3.13", "python3.12", "python3.11":
        python = name and shutil.which(name)
        if python and subprocess.call([python, "-c", check], stderr=subprocess.DEVNULL) == 0:
            return python
    sys.exit("denoised needs Python 3.11 or later; name it in PYTHON")


def _source_digest() -> str:
    """Changes with whatever the package's build reads."""
    kernels = ROOT / "src" / "denoised" / "runtime" / "kernels"
    files = [ROOT / "pyproject.toml", ROOT / "scripts" / "build_hook.py"]
    files += sorted([*kernels.rglob("*.cpp"), *kernels.rglob("*.h")])
    content = os.fsencode(ROOT) + b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(content).hexdigest()


def _run(command: list[str | Path], cure: str) -> None:
    if subprocess.call(command, stdout=sys.stderr):
        sys.exit(f"Setting up {VENV} failed. {cure}, and run this again.")


def _is_stamped(name: str, text: str) -> bool:
    stamp = VENV / f"installed-{name}"
    return stamp.exists() and stamp.read_text() == text


def _stamp(name: str, text: str) -> None:
    (VENV / f"installed-{name}").write_text(text)
