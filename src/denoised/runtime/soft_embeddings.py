"""The expected embedding under a row's probabilities, for self-conditioning.

A sum over the likeliest tokens reads only their rows of the embedding table. The full product needs
the table transposed, which a quantised tensor cannot be, and so a 16-bit copy of it.
"""

from functools import reduce

import numpy as np

from denoised.runtime.devices import Device
from denoised.runtime.ggml import BF16, F16, I32, Tensor, shape
from denoised.runtime.graph import Graph
from denoised.runtime.runner import GraphRunner
from denoised.runtime.store import TensorStore

LIKELIEST = 32
PIECE_TOKENS = 8192  # the copy is in pieces, which suits Vulkan's largest buffer
_TOKENS_AT_ONCE = 1024  # so that filling the copy fits the head's compute buffer
# A product rounds its input to F16, in which a probability of 1 in 262,144 is subnormal. So
# probabilities are scaled up by this first.
_PROBABILITY_SCALE = 16384.0


def of_likeliest(g: Graph, table: Tensor, tokens: Tensor, shares: Tensor) -> Tensor:
    """Takes [count, rows] of tokens, and their shares, which sum to 1 in each row."""
    count, rows = shape(tokens)[:2]
    width = shape(table)[0]
    embeddings = g.reshape(g.get_rows(table, g.reshape(tokens, count * rows)), width, count, rows)
    return g.weighted_sum_of_many(embeddings, g.reshape(shares, count, 1, rows))


class TransposedTable:
    """The 16-bit copy of the table. It can be sized at once, and takes memory only when filled."""

    def __init__(self, table: Tensor, device: Device) -> None:
        self.table = table
        self.store = TensorStore()
        self.is_filled = False
        self.serial = 0  # graphs refer to it, and an address can be reused
        self._device = device
        # To accumulate an F16 product in F32, CUDA would convert the table at every step.
        self._kind = BF16 if device.may_run_cuda_code else F16
        self._pieces = self._new_pieces()

    def fill(self, runner: GraphRunner) -> None:
        if self.is_filled:
            return
        try:
            self.store.allocate(weights=True)
            for first_token, piece in self._pieces.items():
                self._fill_piece(runner, piece, first_token)
        except Exception:
            self.release()
            raise
        self.is_filled = True

    def release(self) -> None:
        self.store.free()
        self.is_filled = False
        self.serial += 1
        self._pieces = self._new_pieces()

    def product(self, g: Graph, probabilities: Tensor) -> Tensor:
        scaled = g.scale(probabilities, _PROBABILITY_SCALE)
        products = []
        for first_token, piece in self._pieces.items():
            columns = g.contiguous(g.columns(scaled, first_token, shape(piece)[0]))
            products.append(g.project(piece, columns, in_f32=self._kind == F16))
        return g.scale(reduce(g.add, products), 1 / _PROBABILITY_SCALE)

    def _new_pieces(self) -> dict[int, Tensor]:
        """Describes the pieces, and returns each by its first token."""
        width, tokens = shape(self.table)[:2]
        pieces = {}
        for first_token in range(0, tokens, PIECE_TOKENS):
            count = min(PIECE_TOKENS, tokens - first_token)
            pieces[first_token] = self.store.new(self._device, self._kind, (count, width))
        return pieces

    def _fill_piece(self, runner: GraphRunner, piece: Tensor, first_token: int) -> None:
        length = shape(piece)[0]
        for start in range(0, length, _TOKENS_AT_ONCE):
            count = min(_TOKENS_AT_ONCE, length - start)
            g = runner.new_graph()
            tokens = g.input(I32, count)
            transposed = g.transpose(g.get_rows(self.table, tokens))
            g.run(g.copy_into(transposed, g.columns(piece, start, count)))
            runner.allocate()
            ids = first_token + start + np.arange(count, dtype=np.int32)
            runner.compute([(tokens, ids.view)])
