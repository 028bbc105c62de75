"""The version, which is the time and the hash of the commit. The build runs this file too.

Unlike a count of commits, the time is the same in a clone, a shallow clone and an archive.
"""

import subprocess
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

_BASE = "0.1.0"
_ARCHIVED = "$Format:%ct %H$"  # `git archive` fills this in
_ROOT = Path(__file__).parents[2]


def find_version() -> str:
    if commit := _checked_out() or (_ARCHIVED if _ARCHIVED[0] != "$" else ""):
        seconds, digest = commit.split()
        moment = time.strftime("%Y%m%d%H%M%S", time.gmtime(int(seconds)))
        return f"{_BASE}.post{moment}+g{digest[:8]}"
    try:
        return metadata.version("denoised")
    except metadata.PackageNotFoundError:
        return f"{_BASE}+unknown"


def _checked_out() -> str:
    """An installed package may lie in another project's repository, which is not ours to ask."""
    if (_ROOT / ".git").exists() and (_ROOT / "scripts/build_hook.py").exists():
        command = ["git", "log", "-1", "--no-show-signature", "--format=%ct %H"]
        with suppress(OSError):
            return subprocess.run(command, cwd=_ROOT, capture_output=True, text=True).stdout
    return ""
