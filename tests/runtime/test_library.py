"""Loading ggml is a call, and no import makes it."""

import os
import subprocess
import sys

import pytest

from denoised.errors import StartupError
from denoised.runtime import ggml

IMPORT_ALL_THEN_LOAD = """
import importlib, sys
from pathlib import Path
import denoised

def is_loaded():
    return "libggml" in Path("/proc/self/maps").read_text()

package = Path(denoised.__file__).parent
for path in package.rglob("*.py"):
    parts = path.relative_to(package.parent).with_suffix("").parts
    if parts[1] not in ("__main__", "replicas"):  # the first runs, and the second needs Ray
        importlib.import_module(".".join(parts).removesuffix(".__init__"))
print("denoised.runtime.graph_backend" in sys.modules, is_loaded())
sys.modules["denoised.runtime.ggml"].load_library()
print(is_loaded())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_module_loads_the_library_when_it_is_imported():
    printed = subprocess.check_output([sys.executable, "-c", IMPORT_ALL_THEN_LOAD], text=True)
    assert printed.splitlines() == ["True False", "True"]


def test_a_library_that_cannot_be_loaded_is_a_startup_error(tmp_path):
    code = "from denoised.runtime.ggml import load_library; load_library()"
    environment = os.environ | {"LLAMA_CPP_LIB_PATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert f"StartupError: cannot load llama.cpp from {tmp_path}" in done.stderr


def test_a_function_that_the_library_lacks_is_named(monkeypatch):
    monkeypatch.setattr(ggml, "GGML_FUNCTIONS", {"levitate": "p:p"})
    with pytest.raises(StartupError, match="has no ggml_levitate; install the version"):
        ggml.load_library.__wrapped__()
