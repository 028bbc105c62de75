"""Whether ggml's AMX kernels work in this build.

Some releases of GCC drop the stores that configure AMX's tiles (GCC bug 114098). Then the first
matmul with repacked, quantised weights kills the process. So a child process tries one.
"""

import subprocess
import sys
from functools import cache

import numpy as np

from denoised.host import system
from denoised.runtime.devices import cpu
from denoised.runtime.ggml import F32, Q8_0, ggml
from denoised.runtime.placement import Placement
from denoised.runtime.runner import GgmlBackends, GraphRunner
from denoised.runtime.store import TensorStore, write

_SIZE = 64


@cache
def amx_is_broken() -> bool:
    if not _amx_buffer_type():
        return False
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.run(command, capture_output=True).returncode != 0


def _amx_buffer_type() -> int | None:
    for buffer_type in cpu().repacking_buffer_types():
        if ggml.backend_buft_name(buffer_type) == b"AMX":
            return buffer_type
    return None


def _multiply() -> None:
    store = TensorStore()
    weights = store.new(cpu(), Q8_0, (_SIZE, _SIZE), _amx_buffer_type())
    store.allocate(weights=True)
    write(weights, np.zeros(ggml.nbytes(weights), np.uint8))
    backends = GgmlBackends(Placement(()), threads=1)
    runner = GraphRunner(backends, [cpu()], capacity=16)
    graph = runner.new_graph()
    graph.output(graph.matmul(weights, graph.input(F32, _SIZE, _SIZE)))
    runner.allocate()
    runner.compute([])


if __name__ == "__main__":
    system.no_core_dumps()
    _multiply()
