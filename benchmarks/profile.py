"""Where a step's time goes, by the operations of its graphs."""

import ctypes
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod

import llama_cpp

from denoised.runtime.ggml import Tensor, ggml, header, shape
from denoised.runtime.graph_backend import GraphBackend


@dataclass
class Profile:
    seconds: Counter[str] = field(default_factory=Counter)
    arithmetic: int = 0  # the multiplications and additions of our quantised products


class _Symbol(ctypes.Structure):
    """What dladdr finds."""

    _fields_ = tuple((name, ctypes.c_char_p) for name in ("file", "base", "name", "address"))


def _name_of(node: Tensor) -> str:
    """Returns the name of ggml's operation, or of our kernel."""
    name = str(ggml.op_desc(node).decode().lower())
    if name != "custom":
        return name
    symbol = _Symbol()
    function = ctypes.c_void_p.from_buffer(header(node).op_params)
    ctypes.CDLL(None).dladdr(function, ctypes.byref(symbol))
    return str(symbol.name.decode())


def profile(backend: GraphBackend, step: Callable[[], object]) -> Profile:
    """Runs the step once, an operation at a time."""
    found = Profile()
    began = 0.0

    def around_each(node: Tensor, is_before: bool) -> bool:
        nonlocal began
        if not is_before:
            seconds = time.perf_counter() - began
            name = _name_of(node)
            found.seconds[name] += seconds
            if name == "product":
                found.arithmetic += 2 * prod(shape(node)) * shape(header(node).src[0])[0]
        began = time.perf_counter()
        return True

    with watching(backend, around_each):
        step()
    return found


@contextmanager
def watching(backend: GraphBackend, watch: Callable[[Tensor, bool], bool]) -> Iterator[None]:
    """Calls `watch(node, True)` before each node. If it says yes, `watch(node, False)` follows."""

    def install(callback: object) -> None:
        for runner in backend._buffers.runners:
            handle = ctypes.c_void_p(runner._handle)
            llama_cpp.llama_cpp._lib.ggml_backend_sched_set_eval_callback(handle, callback, None)

    kind = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool, ctypes.c_void_p)
    callback = kind(lambda node, is_before, _: watch(node, is_before))
    install(callback)
    try:
        yield
    finally:
        install(None)
