"""The output head: logits and samples for the rows of a step that need them, a chunk at a time.

It has graphs of its own, so that which rows need logits never changes the layers' graph.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np

from denoised.runtime.batch import Network, Work
from denoised.runtime.ggml import I32, Tensor
from denoised.runtime.graph import Graph, shape
from denoised.runtime.sampler_graph import SamplerGraph, SamplerShape, Share
from denoised.runtime.scheduler import Scheduler
from denoised.runtime.store import copy_rows, read_into, write
from denoised.steps import Floats, Ints, Output, SampleResult, joined

# The logits that penalties and biases may change in one chunk. Each takes some 40 bytes.
_MOST_ADJUSTED = 1 << 18


@dataclass
class Head:
    network: Network
    hidden: Tensor  # the last layer's rows
    logits: Tensor  # of one chunk
    products: Scheduler
    samplers: Scheduler

    def __post_init__(self) -> None:
        self.chunk = shape(self.logits)[1]
        self._projected: list[int] = []  # the rows of `hidden` whose logits are in `logits`

    def run(self, work: Work, outputs: Ints) -> list[Output]:
        """`outputs` are the rows of `hidden` that need logits, for one segment after another."""
        ends = list(accumulate(len(segment.outputs) for _, segment in work))
        rows, self._projected = np.split(outputs, ends[:-1]), []
        samples: list[list[SampleResult]] = [[] for _ in work]
        for chunk in self._chunks(work):
            self._project(np.concatenate([rows[index][own] for index, own, _ in chunk]))
            shares = [share for *_, share in chunk]
            key = SamplerShape.of(shares)
            graph = self.samplers.prepare(key, partial(self.sampler, key))
            graph.feed(shares)
            self.samplers.compute()
            for (index, own, (spec, part)), result in zip(chunk, graph.read(shares), strict=True):
                samples[index].append(result)
                if graph.soft and spec.keep_soft_embeddings and (soft := work[index][0].soft):
                    copy_rows(graph.soft, part, soft, own.start)
        pairs = zip(samples, rows, strict=True)
        return [Output(joined(parts), partial(self._logits, own)) for parts, own in pairs]

    def product(self, count: int, g: Graph) -> Tensor:
        rows = g.input(I32, count)
        logits = self.network.logits(g, g.get_rows(self.hidden, rows))
        g.run(g.copy_into(logits, g.rows(self.logits, 0, count)))
        return rows

    def sampler(self, of: SamplerShape, g: Graph) -> SamplerGraph:
        return SamplerGraph(self.logits, self.network.transposed_embeddings, of, g)

    def _chunks(self, work: Work) -> Iterator[list[tuple[int, slice, Share]]]:
        """Each entry is a segment's index, some of its outputs, and their place in the chunk."""
        chunk, filled, adjusted = list[tuple[int, slice, Share]](), 0, 0
        for index, (_, segment) in enumerate(work):
            done, spec = 0, segment.sampling
            a_row = len(spec.adjustment.tokens) if spec and spec.adjustment else 0
            while spec and (left := len(segment.outputs) - done):
                room = min(self.chunk - filled, (_MOST_ADJUSTED - adjusted) // max(a_row, 1))
                if room <= 0 and chunk:
                    yield chunk
                    chunk, filled, adjusted = [], 0, 0
                    continue
                count = min(left, max(room, 1))
                own = slice(done, done + count)
                chunk.append((index, own, (spec[own], slice(filled, filled + count))))
                done, filled, adjusted = own.stop, filled + count, adjusted + count * a_row
        if chunk:
            yield chunk

    def _project(self, rows: Ints) -> None:
        write(self.products.prepare(len(rows), partial(self.product, len(rows))), rows)
        self.products.compute()
        self._projected = rows.tolist()

    def _logits(self, own: Ints, wanted: Ints) -> Floats:
        rows = own[wanted]
        found = np.empty((len(rows), self.network.vocabulary_size), np.float32)
        for index, row in enumerate(rows.tolist()):
            if row not in self._projected:
                self._project(rows[index : index + self.chunk])
            read_into(found[index], self.logits, self._projected.index(row))
        return found
