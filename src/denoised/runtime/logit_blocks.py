"""Rows of logits, cut into blocks so that the sampler reads them as seldom as it can.

One pass finds the largest logit of each block. The best token follows from those, and so do the
blocks that hold the likeliest tokens. A block also fits a GPU's shared memory, where its softmax
reads it once. The softmax of a whole row reads and writes it three times.

A tensor called `index` holds whole numbers as floats, on which ggml can do arithmetic.
"""

from math import gcd, prod

from denoised.runtime.ggml import F32, I32, Tensor, shape
from denoised.runtime.graph import Graph

_LARGEST_BLOCK = 512
_SMALLEST_BLOCK = 32


class LogitBlocks:
    def __init__(self, g: Graph, logits: Tensor) -> None:
        self.graph = g
        self.logits = logits
        self.vocabulary_size, self.rows = shape(logits)[:2]
        self.size = gcd(self.vocabulary_size, _LARGEST_BLOCK)
        if self.size < _SMALLEST_BLOCK:
            self.size = self.vocabulary_size
        self.count = self.vocabulary_size // self.size
        self.blocks = g.reshape(logits, self.size, self.count, self.rows)

        every_block = self.by_block(logits)
        top_index = self._argmax(every_block)
        self.tops = g.cast(top_index, I32)  # where each block's largest logit is
        self.maxima = self.by_row(g.gather(every_block, self.tops))
        block_index = self._argmax(self.maxima)
        block = g.cast(block_index, I32)
        self.best_logit = self.by_row(g.gather(self.maxima, block))
        inside = self.by_row(g.gather(self.by_row(top_index), block))
        self.best_index = g.add(g.scale(block_index, self.size), inside)

    def by_block(self, x: Tensor) -> Tensor:
        """Reshapes a tensor into a matrix with a row for each block."""
        blocks = self.count * self.rows
        return self.graph.reshape(x, prod(shape(x)) // blocks, blocks)

    def by_row(self, x: Tensor) -> Tensor:
        """Reshapes a tensor into a matrix with a row for each row of logits."""
        return self.graph.reshape(x, prod(shape(x)) // self.rows, self.rows)

    def logits_of(self, tokens: Tensor) -> Tensor:
        return self.by_row(self.graph.gather(self.logits, tokens))

    def likeliest(self, count: int) -> Tensor:
        """Returns each row's likeliest tokens, unsorted."""
        g = self.graph
        count = min(count, self.vocabulary_size)
        if 4 * count > self.count:  # most of the row would be copied
            return g.cast(self._top_k(self.logits, count), I32)
        # They all lie in as many blocks, namely those with the largest maxima.
        block_index = self._top_k(self.maxima, count)
        copies = g.get_rows(self.blocks, g.cast(block_index, I32))
        place_index = self._top_k(self.by_row(copies), count)
        copy = g.cast(g.scale(place_index, 1 / self.size), I32)  # the cast rounds down
        blocks_between = g.sub(self.by_row(g.gather(block_index, copy)), g.cast(copy, F32))
        return g.cast(g.add(place_index, g.scale(blocks_between, self.size)), I32)

    def _argmax(self, x: Tensor) -> Tensor:
        return self._index(self.graph.reshape(self.graph.argmax(x), 1, shape(x)[1]), x)

    def _top_k(self, x: Tensor, count: int) -> Tensor:
        return self._index(self.graph.top_k_unsorted(x, count), x)

    def _index(self, columns: Tensor, x: Tensor) -> Tensor:
        # On a row of NaN a GPU's index can be anything, and it is about to be used as an address.
        return self.graph.clamp(self.graph.cast(columns, F32), 0, shape(x)[0] - 1)


class BlockSoftmax:
    """The softmax of each row, as the masses of its blocks and the softmax within each."""

    def __init__(self, logits: LogitBlocks, inverse_temperature: Tensor | None) -> None:
        g = logits.graph
        self._graph = g
        self._logits = logits
        self._inverse_temperature = inverse_temperature
        self._scaled = logits.blocks
        if inverse_temperature:
            # Subtracting the block's maximum keeps the terms of the entropy small. Softmax does it
            # anyway, so a row at temperature 1 rounds alike whether or not another is tempered.
            factors = g.reshape(inverse_temperature, 1, 1, logits.rows)
            origins = g.reshape(logits.maxima, 1, logits.count, logits.rows)
            self._scaled = g.scale_rows(logits.blocks, factors, origins)
        self._inside = g.softmax(self._scaled)
        self._gaps = self._below_best(logits.maxima)
        # A mass counts the row's best token as 1.
        top_shares = logits.by_row(g.gather(logits.by_block(self._inside), logits.tops))
        self._masses = g.div(g.exp(self._gaps), top_shares)
        self._total = g.sum_rows(self._masses)

    def probability(self, logits: Tensor) -> Tensor:
        """Takes a few logits of each row."""
        return self._graph.div(self._graph.exp(self._below_best(logits)), self._total)

    def among(self, logits: Tensor) -> Tensor:
        """Takes a few logits of each row, and returns the softmax of those alone."""
        if self._inverse_temperature:
            logits = self._graph.mul(logits, self._inverse_temperature)
        return self._graph.softmax(logits)

    def every_probability(self) -> Tensor:
        g = self._graph
        shares = g.reshape(
            g.div(self._masses, self._total), 1, self._logits.count, self._logits.rows
        )
        return self._logits.by_row(g.mul(self._inside, shares))

    def entropy(self) -> Tensor:
        """Needs a temperature, so that the scaled logits are distances from their block's best."""
        g = self._graph
        sizes = (self._logits.size, 1, self._logits.count, self._logits.rows)
        within = g.matmul_f32(g.reshape(self._scaled, *sizes), g.reshape(self._inside, *sizes))
        block_means = g.add(self._logits.by_row(within), self._gaps)
        mean = g.div(g.sum_rows(g.mul(block_means, self._masses)), self._total)
        return g.sub(g.log(self._total), mean)

    def draw(self, uniforms: Tensor) -> Tensor:
        """Draws a block by its mass, and then a token in it. Returns the token's index."""
        g = self._graph
        logits = self._logits
        target, passed_blocks = self._passed(self._masses, uniforms)
        block_index = g.clamp(g.sum_rows(passed_blocks), 0, logits.count - 1)
        block = g.cast(block_index, I32)
        inside = logits.by_row(g.get_rows(self._inside, block))
        rest = g.sub(target, g.sum_rows(g.mul(self._masses, passed_blocks)))
        mass = logits.by_row(g.gather(self._masses, block))
        # Rounding must not carry the draw past the block's first or last possible token.
        fraction = g.clamp(g.div(rest, mass), 1e-7, 1 - 1e-6)
        _, passed_tokens = self._passed(inside, fraction)
        index = g.add(g.scale(block_index, logits.size), g.sum_rows(passed_tokens))
        return g.clamp(index, 0, logits.vocabulary_size - 1)

    def _below_best(self, logits: Tensor) -> Tensor:
        """Takes a few logits of each row, and returns their tempered distances from the best."""
        best = self._logits.best_logit
        if self._inverse_temperature:
            return self._graph.scale_rows(logits, self._inverse_temperature, best)
        return self._graph.sub(logits, best)

    def _passed(self, weights: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
        """Returns that fraction of each row's total, and a 1 for each running sum below it."""
        g = self._graph
        running = g.cumsum(weights)
        total = g.columns(running, shape(weights)[0] - 1, 1)
        target = g.mul(fraction, total)
        shortfall = g.scale(g.sub(running, target), -1.0)
        return target, g.step(shortfall)
