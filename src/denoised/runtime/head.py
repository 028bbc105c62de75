"""Logits for the rows that need them, a chunk at a time, in one product for all requests.

The head has graphs of its own, so that which rows need logits never changes the layers' graph.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from denoised.runtime.ggml import I32, Tensor
from denoised.runtime.graph import Graph, shape
from denoised.runtime.kv_cache import KVCache
from denoised.runtime.network import Network
from denoised.runtime.sampler_graph import SamplerGraph, signature
from denoised.runtime.scheduler import Scheduler
from denoised.runtime.store import read_into, write
from denoised.steps import Floats, Ints, SampleResult, SampleSpec, sample_in_chunks


@dataclass
class Head:
    network: Network
    hidden: Tensor  # the last layer's rows
    logits: Tensor  # of one chunk
    products: Scheduler
    samplers: Scheduler

    def __post_init__(self) -> None:
        self.chunk = shape(self.logits)[1]
        self.begin(np.empty(0, np.int32))

    def begin(self, wanted: Ints) -> None:
        """A step has run, and these rows of `hidden` will be asked about, mostly in order."""
        self._wanted, self._ready = wanted, range(0)

    def rows_of(self, part: range) -> Ints:
        """Where the logits of these wanted rows are. Later ones are computed along with them."""
        if part.start not in self._ready or part[-1] not in self._ready:
            rows = self._wanted[part.start : part.start + self.chunk]
            write(self.products.prepare(len(rows), partial(self.product, len(rows))), rows)
            self.products.compute()
            self._ready = range(part.start, part.start + len(rows))
        return np.array(part, np.int32) - self._ready.start

    def product(self, count: int, g: Graph) -> Tensor:
        rows = g.input(I32, count)
        logits = self.network.logits(g, g.get_rows(self.hidden, rows))
        g.run(g.copy_into(logits, g.rows(self.logits, 0, count)))
        return rows

    def sampler(
        self, spec: SampleSpec, count: int, soft: Tensor | None, first_row: int, g: Graph
    ) -> SamplerGraph:
        graph = SamplerGraph(g, self.logits, count)
        graph.ask(spec, self.network, soft, first_row)
        return graph


@dataclass(frozen=True)
class DeviceOutput:
    head: Head
    own: range  # of the head's wanted rows
    context: KVCache

    def sample(self, spec: SampleSpec) -> SampleResult:
        return sample_in_chunks(self._sample, spec, len(self.own), self.head.chunk)

    def logits(self, rows: Ints) -> Floats:
        found = np.empty((len(rows), self.head.network.vocabulary_size), np.float32)
        for row, values in zip(rows.tolist(), found, strict=True):
            (held,) = self.head.rows_of(self.own[row : row + 1]).tolist()
            read_into(values, self.head.logits, held)
        return found

    def _sample(self, part: slice, spec: SampleSpec) -> SampleResult:
        head, soft = self.head, self.context.soft
        rows = head.rows_of(self.own[part])
        key = len(rows), signature(spec), soft and (self.context.serial, part.start)
        build = partial(head.sampler, spec, len(rows), soft, part.start)
        graph = head.samplers.prepare(key, build)
        graph.feed(rows, spec)
        head.samplers.compute()
        return graph.read()
