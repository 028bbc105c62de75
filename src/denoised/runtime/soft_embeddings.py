"""The expected embedding under a row's probabilities, for self-conditioning.

The product needs the embedding table transposed, which a quantised tensor cannot be. So there is
an F16 copy, in pieces: that bounds the memory for making it, and suits Vulkan's largest buffer.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from denoised import cpus
from denoised.runtime.ggml import F16, I32, Tensor, ggml
from denoised.runtime.graph import Graph, shape
from denoised.runtime.scheduler import own_scheduler
from denoised.runtime.store import write

PIECE_TOKENS = 8192
# One part in 262,144 is subnormal in F16, to which a product rounds its input.
_HEADROOM = 16384.0


def fill_pieces(table: Tensor, pieces: Sequence[Tensor]) -> None:
    with own_scheduler([], cpus.usable_cores(), capacity=16) as scheduler:
        for index, piece in enumerate(pieces):
            g, count = scheduler.new_graph(), shape(piece)[0]
            tokens = g.input(I32, count)
            result = g.output(g.cast(g.transpose(g.get_rows(table, tokens)), F16))
            scheduler.allocate()
            write(tokens, np.arange(count, dtype=np.int32) + index * PIECE_TOKENS)
            scheduler.compute()
            ggml.backend_tensor_copy(result, piece)


def soft_embeddings(g: Graph, pieces: Sequence[Tensor], probabilities: Tensor) -> Tensor:
    scaled = g.scale(probabilities, _HEADROOM)
    products = (
        g.matmul_f32(piece, g.contiguous(g.columns(scaled, i * PIECE_TOKENS, shape(piece)[0])))
        for i, piece in enumerate(pieces)
    )
    return g.scale(reduce(g.add, products), 1 / _HEADROOM)
