"""Our own CPU kernels, as operations of a ggml graph. The package's build compiles them."""

import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL, c_bool, c_int, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from denoised.host import cpus
from denoised.runtime.fused_cpu import cpu_operations
from denoised.runtime.ggml import F32, I8, Tensor, header, shape
from denoised.runtime.graph import Graph, Matrix
from denoised.steps.arrays import rounded_up

INSTRUCTION_SETS = "avx512", "avx2"  # the faster first
FOLDER = Path(__file__).parent
_SUFFIX = ".dll" if os.name == "nt" else ".so"


class Kernels:
    """The kernels of one instruction set."""

    def __init__(self, name: str, library: CDLL) -> None:
        library.pack.argtypes = [c_void_p, c_void_p, c_int64, c_int, c_int]
        library.pack.restype = None
        library.activation_bytes.argtypes = [c_int64]
        library.activation_bytes.restype = c_int64
        library.has_float_product.argtypes = [c_int, c_int64]
        library.has_float_product.restype = c_bool
        self.name = name
        self.library = library
        self.fused = cpu_operations(library)

    def has(self, kind: int) -> bool:
        return bool(self.library.block_inputs(kind))

    def multiplies_floats(self, kind: int, inputs: int) -> bool:
        return bool(self.library.has_float_product(kind, inputs))

    def packed_shape(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        inputs, outputs, *experts = sizes
        return inputs, rounded_up(outputs, self.library.tile_outputs()), *experts

    def pack(self, matrix: "PackedMatrix", address: int) -> None:
        """Fills a packed matrix from the weights at this address, which are in ggml's layout."""
        parts = cpus.usable_cores()

        def pack_part(part: int) -> None:
            self.library.pack(matrix.tensor, address, matrix.outputs, part, parts)

        with ThreadPoolExecutor(parts) as threads:
            list(threads.map(pack_part, range(parts)))

    def product(self, g: Graph, matrix: "PackedMatrix", x: Tensor, chosen: Tensor | None) -> Tensor:
        block = self.library.block_inputs(header(matrix.tensor).type)
        quantised = self._quantised(g, x, block)
        if chosen:
            sizes = (matrix.outputs, *shape(chosen)[:2])
            return g.custom(self.library.product, F32, sizes, matrix.tensor, quantised, chosen)
        sizes = (matrix.outputs, *shape(x)[1:3])
        return g.custom(self.library.product, F32, sizes, matrix.tensor, quantised)

    def _quantised(self, g: Graph, x: Tensor, block: int) -> Tensor:
        """Returns the rows in 8 bits. All the products that read them share one node."""
        key = (x, block)
        if key not in g.shared:
            inputs, *rows, _ = shape(x)
            sizes = (self.library.activation_bytes(inputs), *rows)
            quantise = getattr(self.library, f"quantise_by_{block}")
            g.shared[key] = g.custom(quantise, I8, sizes, x)
        return g.shared[key]


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """A matrix with the type and size of its weights, in a layout that only our kernels read."""

    outputs: int
    kernels: Kernels

    def __call__(self, g: Graph, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        return self.kernels.product(g, self, x, chosen)


@cache
def available(folder: Path = FOLDER) -> dict[str, Kernels]:
    """Returns the kernels that were built and that this processor can run, the fastest first."""
    found = {}
    for name in INSTRUCTION_SETS:
        path = folder / f"lib{name}{_SUFFIX}"
        if not path.exists():
            continue
        library = CDLL(str(path))
        library.is_supported.restype = c_bool
        if library.is_supported():
            found[name] = Kernels(name, library)
    return found
