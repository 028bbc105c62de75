"""The ggml and llama.cpp that llama-cpp-python ships.

Importing this module loads no library. `load_library` does, and fills `ggml`, `gguf` and `llama`
with their functions. Reading a GGUF, loading a vocabulary and listing the devices all call it.
"""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NewType

from denoised.errors import StartupError
from denoised.runtime.ggml_api import (
    C_TYPES,
    GGML_FUNCTIONS,
    GGUF_FUNCTIONS,
    InitParams,
    TensorHeader,
)
from denoised.runtime.ggml_log import abort_callback, log_callback

Tensor = NewType("Tensor", int)

# Values of `ggml_type`.
F32 = 0
F16 = 1
Q8_0 = 8
I8 = 24
I32 = 26
I64 = 27
BF16 = 30

PRECISION_F32 = 10
USAGE_WEIGHTS = 1

# A step with fewer rows ends soon anyway, and calling into Python would slow it.
ROWS_WORTH_ABORTING = 64

ggml = SimpleNamespace()  # the functions of `GGML_FUNCTIONS`
gguf = SimpleNamespace()  # the functions of `GGUF_FUNCTIONS`
llama = SimpleNamespace()  # the members of the module `llama_cpp`

header = TensorHeader.from_address


def library_folder() -> Path:
    if chosen := os.environ.get("LLAMA_CPP_LIB_PATH"):
        return Path(chosen)
    package = find_spec("llama_cpp")
    assert package and package.origin  # it is a dependency
    return Path(package.origin).parent / "lib"


@cache
def load_library() -> None:
    """Loads the library, checks that it has every function that we use, and takes over its log."""
    try:
        import llama_cpp  # this import loads libllama
    except (OSError, RuntimeError) as error:
        raise StartupError(
            f"cannot load llama.cpp from {library_folder()} ({error}); "
            "install llama-cpp-python again, or check LLAMA_CPP_LIB_PATH"
        ) from None
    from llama_cpp._ctypes_extensions import load_shared_library

    # A wheel holds copies of each library under several names, and loading one by name would give
    # us a second ggml. libllama's handle finds the symbols of its own, except on Windows.
    names = ("ggml-base", "ggml") if os.name == "nt" else ("llama",)
    libraries = [load_shared_library(name, library_folder()) for name in names]
    for name, signature in GGML_FUNCTIONS.items():
        setattr(ggml, name, _bind(libraries, f"ggml_{name}", signature))
    for name, signature in GGUF_FUNCTIONS.items():
        setattr(gguf, name, _bind(libraries, f"gguf_{name}", signature))
    vars(llama).update(vars(llama_cpp))
    ggml.set_abort_callback(abort_callback)
    llama.llama_log_set(log_callback, ctypes.c_void_p())


def _bind(libraries: list[ctypes.CDLL], symbol: str, signature: str) -> Any:
    result, arguments = signature.split(":")
    for library in libraries:
        if hasattr(library, symbol):
            function = library[symbol]
            function.restype = C_TYPES[result]
            function.argtypes = [C_TYPES[letter] for letter in arguments]
            return function
    raise StartupError(
        f"the ggml in {library_folder()} has no {symbol}; "
        "install the version of llama-cpp-python that denoised pins"
    )


def new_context(tensors: int, extra_bytes: int = 0) -> int:
    """Returns room for the descriptions of that many tensors. Their data lives elsewhere."""
    size = tensors * ggml.tensor_overhead() + extra_bytes
    return int(ggml.init(InitParams(mem_size=size, mem_buffer=None, no_alloc=True)))


def new_tensor(context: int, kind: int, sizes: tuple[int, ...]) -> Tensor:
    return Tensor(ggml.new_tensor_4d(context, kind, *four_axes(sizes)))


def four_axes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Fills a shape up with ones, as every ggml tensor has four axes."""
    return (*sizes, 1, 1, 1)[:4]


def shape(tensor: Tensor) -> tuple[int, ...]:
    """Returns the sizes of the four axes, in ggml's order: the fastest first."""
    return tuple(header(tensor).ne)


def describe_node(node: Tensor) -> str:
    operation = ggml.op_desc(node).decode()
    kind = ggml.type_name(header(node).type).decode()
    return f"{operation} ({kind})"
