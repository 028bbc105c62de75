"""The expected embedding under a row's probabilities, for self-conditioning.

A sum over the likeliest tokens reads only their rows of the embedding table. The full product needs
the table transposed, which a quantised tensor cannot be, and so a 16-bit copy of it.
"""

from functools import partial, reduce

import numpy as np

from denoised.runtime.devices import Device
from denoised.runtime.ggml import BF16, F16, I32, Tensor, shape
from denoised.runtime.graph import Graph
from denoised.runtime.runner import GraphRunner
from denoised.runtime.store import TensorStore

LIKELIEST = 32
PIECE_TOKENS = 8192  # the copy is in pieces, which suits Vulkan's largest buffer
_TOKENS_AT_ONCE = 1024  # so that making it fits the head's compute buffer
# One part in 262,144 is subnormal in F16, to which a product rounds its input.
_HEADROOM = 16384.0


def of_likeliest(g: Graph, table: Tensor, tokens: Tensor, probabilities: Tensor) -> Tensor:
    """Takes [count, rows] of tokens, and scales their probabilities to sum to 1."""
    (count, rows), width = shape(tokens)[:2], shape(table)[0]
    weights = g.gather(probabilities, tokens)
    embeddings = g.get_rows(table, g.reshape(tokens, count * rows))
    return g.mean_of_many(g.reshape(embeddings, width, count, rows), weights)


class TransposedTable:
    """The copy. It is described at once, so that it can be sized, and takes memory when filled."""

    def __init__(self, table: Tensor, device: Device) -> None:
        self.table, self._device = table, device
        # To accumulate an F16 product in F32, CUDA would convert the table at every step.
        self._kind = BF16 if device.may_run_cuda_code else F16
        self.store, self.is_filled = TensorStore(), False
        self.serial = 0  # graphs refer to it, and an address can be reused
        self._describe()

    def fill(self, runner: GraphRunner) -> None:
        if self.is_filled:
            return
        try:
            self.store.allocate(weights=True)
            for index, piece in enumerate(self._pieces):
                for start in range(0, shape(piece)[0], _TOKENS_AT_ONCE):
                    self._fill_part(runner, piece, start, index * PIECE_TOKENS + start)
        except Exception:
            self.release()
            raise
        self.is_filled = True

    def release(self) -> None:
        self.store.free()
        self.is_filled, self.serial = False, self.serial + 1
        self._describe()

    def product(self, g: Graph, probabilities: Tensor) -> Tensor:
        matmul = partial(g.project, in_f32=self._kind == F16)
        scaled = g.scale(probabilities, _HEADROOM)
        products = (
            matmul(piece, g.contiguous(g.columns(scaled, i * PIECE_TOKENS, shape(piece)[0])))
            for i, piece in enumerate(self._pieces)
        )
        return g.scale(reduce(g.add, products), 1 / _HEADROOM)

    def _describe(self) -> None:
        width, tokens = shape(self.table)[:2]
        self._pieces = [
            self.store.new(self._device, self._kind, (min(PIECE_TOKENS, tokens - start), width))
            for start in range(0, tokens, PIECE_TOKENS)
        ]

    def _fill_part(self, runner: GraphRunner, piece: Tensor, start: int, token: int) -> None:
        g, count = runner.new_graph(), min(_TOKENS_AT_ONCE, shape(piece)[0] - start)
        tokens = g.input(I32, count)
        rows = g.transpose(g.get_rows(self.table, tokens))
        g.run(g.copy_into(rows, g.columns(piece, start, count)))
        runner.allocate()
        runner.compute([(tokens, partial(np.arange, token, token + count, dtype=np.int32))])
