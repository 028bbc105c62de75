"""The version, which is the time and the hash of the commit. The build runs this file too.

Unlike a count of commits, the time is the same in a clone, a shallow clone and an archive.
"""

import subprocess
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

_BASE = "0.1.0"
_ARCHIVED = "$Format:%ct %H$"  # `git archive` fills this in
_ROOT = Path(__file__).parents[2]


@cache
def find_version() -> str:
    """A checkout's version comes from git, as an editable install outlives its commit."""
    if commit := _checked_out_commit() or _archived_commit():
        seconds, digest = commit.split()
        moment = time.strftime("%Y%m%d%H%M%S", time.gmtime(int(seconds)))
        return f"{_BASE}.post{moment}+g{digest[:8]}"
    try:
        return metadata.version("denoised")
    except metadata.PackageNotFoundError:
        return f"{_BASE}+unknown"


def _checked_out_commit() -> str:
    # An installed package may lie in another project's repository, so .git alone proves nothing.
    if (_ROOT / ".git").exists() and (_ROOT / "scripts/build_hook.py").exists():
        command = ["git", "log", "-1", "--no-show-signature", "--format=%ct %H"]
        with suppress(OSError):
            return subprocess.run(command, cwd=_ROOT, capture_output=True, text=True).stdout
    return ""


def _archived_commit() -> str:
    return "" if _ARCHIVED.startswith("$") else _ARCHIVED
