"""The llama.cpp source that `scripts/test` unpacks: it has real templates, and lists its flags."""

import subprocess
from functools import cache
from pathlib import Path


@cache
def llama_source():
    script = Path(__file__).parents[1] / "scripts" / "llama-source"
    return Path(subprocess.check_output(script, text=True).strip()) / "vendor" / "llama.cpp"
