"""The output head: logits and samples for the rows of a step that need them, a chunk at a time.

The head has graphs of its own, so that which rows need logits never changes the layers' graph.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from denoised.runtime.devices import Device
from denoised.runtime.ggml import I32, Tensor
from denoised.runtime.graph import Graph
from denoised.runtime.groups import Work, power_of_two
from denoised.runtime.kv_cache import KVCache
from denoised.runtime.network import Network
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
_ROWS_ON_CPU = 32
_ROWS_ON_GPU = 128
# These hold a whole canvas, so the output matrix is read once. They take some 600 MiB more.
_ROWS_ON_LARGE_GPU = 256
_LARGE_GPU_BYTES = 30 << 30


class _HeadGraph(NamedTuple):
    rows: Tensor
    logits: Tensor
    sampler: SamplerGraph | None


class _Piece(NamedTuple):
    """The outputs of one segment that are in one chunk."""

    index_in_work: int
    outputs: slice
    share: Share


def split_outputs(work: Work, outputs: Ints) -> list[Ints]:
    """Returns each segment's part of a step's output rows."""
    parts = []
    start = 0
    for _, segment in work:
        stop = start + len(segment.outputs)
        parts.append(outputs[start:stop])
        start = stop
    return parts


def _chunk_rows(gpus: Sequence[Device]) -> int:
    if not gpus:
        return _ROWS_ON_CPU
    return _ROWS_ON_LARGE_GPU if gpus[0].total_memory >= _LARGE_GPU_BYTES else _ROWS_ON_GPU


class Head:
    def __init__(
        self,
        *,
        network: Network,
        hidden: Tensor,
        runner: GraphRunner,
        table: TransposedTable | None,
    ) -> None:
        self.hidden = hidden  # the last layer's rows
        self.runner = runner
        self.chunk_rows = _chunk_rows(runner.gpus)
        self._network = network
        self._table = table
        self._projected: list[int] = []  # the rows of `hidden` whose logits the live graph holds

    def run(self, work: Work, outputs: Ints) -> list[Output]:
        """`outputs` are the rows of `hidden` that need logits, for one segment after another."""
        self._projected = []
        rows = split_outputs(work, outputs)
        samples: list[list[SampleResult]] = [[] for _ in work]
        for chunk in self._chunks(work):
            wanted = np.concatenate([rows[piece.index_in_work][piece.outputs] for piece in chunk])
            results = self._compute(wanted, [piece.share for piece in chunk])
            for piece, result in zip(chunk, results, strict=True):
                samples[piece.index_in_work].append(result)
                cache, _ = work[piece.index_in_work]
                self._keep_soft_embeddings(piece, cache)
        return [
            Output(joined(own_samples), partial(self._logits, own_rows))
            for own_samples, own_rows in zip(samples, rows, strict=True)
        ]

    def build(self, count: int, sampler_shape: SamplerShape | None, g: Graph) -> _HeadGraph:
        rows = g.input(I32, count)
        logits = g.output(self._network.logits(g, g.get_rows(self.hidden, rows)))
        sampler = SamplerGraph(g, logits, sampler_shape, self._table) if sampler_shape else None
        return _HeadGraph(rows, logits, sampler)

    def _chunks(self, work: Work) -> Iterator[list[_Piece]]:
        chunk: list[_Piece] = []
        filled = 0  # the chunk's rows
        adjusted = 0  # the chunk's adjusted logits
        for index, (_, segment) in enumerate(work):
            spec = segment.sampling
            if not spec:
                continue
            adjusted_per_row = len(spec.adjustment.tokens) if spec.adjustment else 0
            done = 0
            while done < len(segment.outputs):
                room = self.chunk_rows - filled
                if adjusted_per_row:
                    room = min(room, (_MOST_ADJUSTED - adjusted) // adjusted_per_row)
                if room <= 0 and chunk:
                    yield chunk
                    chunk = []
                    filled = adjusted = 0
                    continue
                count = min(len(segment.outputs) - done, max(room, 1))
                outputs = slice(done, done + count)
                share = (spec[outputs], slice(filled, filled + count))
                chunk.append(_Piece(index, outputs, share))
                done += count
                filled += count
                adjusted += count * adjusted_per_row
        if chunk:
            yield chunk

    def _compute(self, rows: Ints, shares: Sequence[Share] = ()) -> list[SampleResult]:
        """Computes the logits of these rows of `hidden`, and returns each share's samples."""
        count = len(rows)
        if self.runner.gpus:  # a GPU replays a graph only if it has seen its shape
            count = max(power_of_two(count), _ROWS_ON_CPU)
        sampler_shape = SamplerShape.of(shares, count) if shares else None
        table_serial = None
        if self._table and sampler_shape and "all" in sampler_shape.soft_embeddings:
            self._table.fill(self.runner)
            table_serial = self._table.serial
        key = (count, sampler_shape, table_serial)
        self._live = self.runner.prepare(key, partial(self.build, count, sampler_shape))
        self._projected = rows.tolist()
        rows_input = (self._live.rows, np.resize(rows, count).view)
        sampler = self._live.sampler
        if not sampler:
            self.runner.compute([rows_input])
            return []
        inputs = [rows_input, *sampler.inputs(shares)]
        return sampler.results(shares, self.runner.compute(inputs, list(sampler.outputs.values())))

    def _keep_soft_embeddings(self, piece: _Piece, cache: KVCache) -> None:
        spec, chunk_rows = piece.share
        sampler = self._live.sampler
        if sampler and cache.storage.soft and spec.soft_embeddings:
            copy_rows(
                self.runner.input_backend,
                source=sampler.soft[spec.soft_embeddings],
                rows=chunk_rows,
                target=cache.storage.soft,
                first_row=cache.first_soft_row + piece.outputs.start,
            )

    def _logits(self, segment_rows: Ints, wanted: Ints) -> Floats:
        """Copies whole rows of logits to the host. Any that the live graph lacks are computed."""
        rows = segment_rows[wanted]
        logits = np.empty((len(rows), self._network.vocabulary_size), np.float32)
        for index, row in enumerate(rows.tolist()):
            if row not in self._projected:
                self._compute(rows[index : index + self.chunk_rows])
            read_into(logits[index], self._live.logits, self._projected.index(row))
        return logits
