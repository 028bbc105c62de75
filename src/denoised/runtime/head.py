"""The output head: logits and samples for the rows of a step that need them, a chunk at a time.

It has graphs of its own, so that which rows need logits never changes the layers' graph.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from denoised.runtime.batch import Network
from denoised.runtime.ggml import I32, Tensor
from denoised.runtime.graph import Graph
from denoised.runtime.groups import Work, power_of_two
from denoised.runtime.runner import GraphRunner
from denoised.runtime.sampler_graph import SamplerGraph, SamplerShape, Share
from denoised.runtime.soft_embeddings import TransposedTable
from denoised.runtime.store import copy_rows, read_into
from denoised.steps.arrays import Floats, Ints
from denoised.steps.sampling import SampleResult, joined
from denoised.steps.segment import Output

# The logits that penalties and biases may change in one chunk. Each takes some 40 bytes.
_MOST_ADJUSTED = 1 << 18
# The head holds logits for this many rows at once. A GPU is fastest on wide products.
_ROWS_ON_CPU, _ROWS_ON_GPU = 32, 128


class _HeadGraph(NamedTuple):
    rows: Tensor
    logits: Tensor
    sampler: SamplerGraph | None


def split_outputs(work: Work, outputs: Ints) -> list[Ints]:
    """Returns each segment's part of a step's output rows."""
    ends = list(accumulate(len(segment.outputs) for _, segment in work))
    return np.split(outputs, ends[:-1])


@dataclass(kw_only=True)
class Head:
    network: Network
    hidden: Tensor  # the last layer's rows
    runner: GraphRunner
    table: TransposedTable | None

    def __post_init__(self) -> None:
        self.chunk = _ROWS_ON_GPU if self.runner.gpus else _ROWS_ON_CPU
        self._projected: list[int] = []  # the rows of `hidden` whose logits the live graph holds

    def run(self, work: Work, outputs: Ints) -> list[Output]:
        """`outputs` are the rows of `hidden` that need logits, for one segment after another."""
        rows, self._projected = split_outputs(work, outputs), []
        samples: list[list[SampleResult]] = [[] for _ in work]
        for chunk in self._chunks(work):
            wanted = np.concatenate([rows[index][own] for index, own, _ in chunk])
            results = self._compute(wanted, [share for *_, share in chunk])
            for (index, own, (spec, part)), result in zip(chunk, results, strict=True):
                samples[index].append(result)
                cache, sampler = work[index][0], self._live.sampler
                if sampler and cache.storage.soft and spec.soft_embeddings:
                    source = self.runner.input_backend, sampler.soft[spec.soft_embeddings], part
                    copy_rows(*source, cache.storage.soft, cache.first_soft_row + own.start)
        pairs = zip(samples, rows, strict=True)
        return [Output(joined(parts), partial(self._logits, own)) for parts, own in pairs]

    def build(self, count: int, of: SamplerShape | None, g: Graph) -> _HeadGraph:
        rows = g.input(I32, count)
        logits = g.output(self.network.logits(g, g.get_rows(self.hidden, rows)))
        return _HeadGraph(rows, logits, SamplerGraph(g, logits, of, self.table) if of else None)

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

    def _compute(self, rows: Ints, shares: Sequence[Share] = ()) -> list[SampleResult]:
        count = max(power_of_two(len(rows)), _ROWS_ON_CPU) if self.runner.gpus else len(rows)
        of, serial = SamplerShape.of(shares, count) if shares else None, None
        if self.table and of and "all" in of.soft_embeddings:
            self.table.fill(self.runner)
            serial = self.table.serial
        self._live = self.runner.prepare((count, of, serial), partial(self.build, count, of))
        sampler, self._projected = self._live.sampler, rows.tolist()
        chosen = self._live.rows, np.resize(rows, count).view
        if not sampler:
            self.runner.compute([chosen])
            return []
        inputs, outputs = [chosen, *sampler.inputs(shares)], list(sampler.outputs.values())
        return sampler.results(shares, self.runner.compute(inputs, outputs))

    def _logits(self, own: Ints, wanted: Ints) -> Floats:
        rows = own[wanted]
        found = np.empty((len(rows), self.network.vocabulary_size), np.float32)
        for index, row in enumerate(rows.tolist()):
            if row not in self._projected:
                self._compute(rows[index : index + self.chunk])
            read_into(found[index], self._live.logits, self._projected.index(row))
        return found
