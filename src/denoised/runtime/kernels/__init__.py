"""Our own CPU kernels, as operations of a ggml graph. The package's build compiles them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from denoised.host import cpus
from denoised.runtime.ggml import F32, I8, Tensor, header, shape
from denoised.runtime.graph import Graph, Matrix
from denoised.steps.arrays import rounded_up

INSTRUCTION_SETS = "avx512", "avx2"  # the faster first
FOLDER = Path(__file__).parent


class Kernels:
    """The kernels of one instruction set."""

    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.name, self.library = name, library
        pointer, long, int_ = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
        library.pack.argtypes, library.pack.restype = [pointer, pointer, long, int_, int_], None
        library.activation_bytes.argtypes, library.activation_bytes.restype = [long], long
        library.has_float_product.argtypes = [int_, long]
        library.has_float_product.restype = ctypes.c_bool

    def has(self, kind: int) -> bool:
        return bool(self.library.block_inputs(kind))

    def multiplies_floats(self, kind: int, inputs: int) -> bool:
        return bool(self.library.has_float_product(kind, inputs))

    def packed_shape(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return sizes[0], rounded_up(sizes[1], self.library.tile_outputs()), *sizes[2:]

    def pack(self, matrix: "PackedMatrix", address: int) -> None:
        """Fills it from the same weights in ggml's layout."""
        parts = cpus.usable_cores()
        pack = partial(self.library.pack, matrix.tensor, address, matrix.outputs)
        with ThreadPoolExecutor(parts) as threads:
            list(threads.map(pack, range(parts), [parts] * parts))

    def product(self, g: Graph, matrix: "PackedMatrix", x: Tensor, chosen: Tensor | None) -> Tensor:
        inputs, *rows, _ = shape(x)
        block = self.library.block_inputs(header(matrix.tensor).type)
        if (key := (x, block)) not in g.shared:  # so it is quantised once for all that read it
            sizes = self.library.activation_bytes(inputs), *rows
            g.shared[key] = g.custom(getattr(self.library, f"quantise_by_{block}"), I8, sizes, x)
        sources = matrix.tensor, g.shared[key], *([chosen] if chosen else [])
        sizes = matrix.outputs, *(shape(chosen)[:2] if chosen else rows)
        return g.custom(self.library.product, F32, sizes, *sources)


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """Its tensor has the type and size of the weights, but a layout that only our kernels read."""

    outputs: int
    kernels: Kernels

    def __call__(self, g: Graph, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        return self.kernels.product(g, self, x, chosen)


@cache
def available(folder: Path = FOLDER) -> dict[str, Kernels]:
    """Returns those that were built and that this processor can run, the fastest first."""
    found = {}
    for name in INSTRUCTION_SETS:
        if (path := folder / f"lib{name}.so").exists():
            library = ctypes.CDLL(str(path))
            library.is_supported.restype = ctypes.c_bool
            if library.is_supported():
                found[name] = Kernels(name, library)
    return found
