"""A step's rows as a family's network sees them: joined for products, apart for attention."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from denoised.footprint import rounded_up
from denoised.runtime.ggml import F16, I32, Tensor, header
from denoised.runtime.graph import Graph, shape
from denoised.runtime.kv_cache import CacheLayout, KVCache
from denoised.runtime.store import write
from denoised.steps import Attention, Ints, Segment

Work = Sequence[tuple[KVCache, Segment]]
Fill = Callable[[Work], NDArray[np.generic]]

_NARROWING = 32


def signature(work: Work) -> Hashable:
    """Steps with equal signatures run the same graph, with other inputs."""
    each = (
        (
            cache.serial,
            len(segment.tokens),
            cache.keys_in_view(segment),
            segment.attention,
            segment.conditioned,
        )
        for cache, segment in work
    )
    return needs_logits(work), _narrowed_size(work), *each


def needs_logits(work: Work) -> bool:
    return any(len(segment.outputs) for _, segment in work)


def _narrowed_size(work: Work) -> int:
    """Returns the rows that the last layer keeps, rounded up, or 0 if that would save little."""
    size = rounded_up(sum(len(segment.outputs) for _, segment in work), _NARROWING)
    return size if 2 * size <= sum(len(segment.tokens) for _, segment in work) else 0


class Batch:
    def __init__(self, graph: Graph, work: Work, layers: range, *, flash: bool) -> None:
        self.layers = layers  # all, unless the pass is cut
        self.resumed: Tensor | None = None  # the residual stream before the first of them
        self.graph = graph
        self.work = work
        self._flash = flash
        self._inputs: dict[Hashable, tuple[Tensor, Fill]] = {}
        *self.starts, self.size = 0, *accumulate(len(segment.tokens) for _, segment in work)
        self._views: dict[tuple[int, int], tuple[Tensor, int, Tensor | None]] = {}
        self._narrowed = False
        self.tokens = self._joined("tokens", lambda segment: segment.tokens)
        self.positions = self._joined("positions", lambda segment: segment.positions)

    def feed(self, work: Work) -> None:
        """Sets every input: the allocator may have written over any of them."""
        for tensor, fill in self._inputs.values():
            if header(tensor).buffer:
                write(tensor, fill(work))

    def narrow(self, x: Tensor) -> Tensor:
        """After the last attention, only the rows that need logits need to go on."""
        if not (size := _narrowed_size(self.work)):
            return x
        self._narrowed = True
        kept = self._input("kept", I32, (size,), lambda work: np.resize(self._outputs(work), size))
        return self.graph.get_rows(x, kept)

    def outputs(self, work: Work) -> Ints:
        """Which of the last layer's rows need logits."""
        rows = self._outputs(work)
        return np.arange(len(rows), dtype=np.int32) if self._narrowed else rows

    def _outputs(self, work: Work) -> Ints:
        pairs = zip(self.starts, work, strict=True)
        return np.concatenate([start + each.outputs for start, (_, each) in pairs], dtype=np.int32)

    def each(self, x: Tensor, change: Callable[[KVCache, Segment, Tensor], Tensor]) -> Tensor:
        """Changes each request's rows in a way of its own."""
        g = self.graph
        parts = [
            change(cache, segment, g.rows(x, start, len(segment.tokens)))
            for start, (cache, segment) in zip(self.starts, self.work, strict=True)
        ]
        return g.concat(parts, axis=1)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Takes [head size, heads, rows], keeps K and V, and returns [all heads, rows]."""
        g = self.graph
        head_size, heads = shape(q)[:2]
        g.run(q, k, v)
        q, k, v = (g.reshape(x, head_size * shape(x)[1], self.size) for x in (q, k, v))
        results = []
        for index, (cache, segment) in enumerate(self.work):
            start, count = self.starts[index], len(segment.tokens)
            window = cache.layout.layers[layer].window
            if (key := (index, window)) not in self._views:
                self._views[key] = (
                    self._cache_rows(*key),
                    cache.keys_in_view(segment, window),
                    self._mask(*key),
                )
            cache_rows, in_view, mask = self._views[key]
            keys = g.set_rows(cache.keys[layer], g.rows(k, start, count), cache_rows)
            values = g.set_rows(cache.values[layer], g.rows(v, start, count), cache_rows)
            g.run(keys, values)
            attended = self._attention(
                g.heads(q, head_size, start, count),
                g.heads(keys, head_size, 0, in_view),
                g.heads(values, head_size, 0, in_view),
                mask,
                scale,
            )
            results.append(attended)
        return g.reshape(g.concat(results, axis=2), head_size * heads, self.size)

    def _attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        g = self.graph
        if self._flash:
            return g.flash_attention(q, k, v, mask, scale)
        weights = g.softmax(g.matmul_f32(k, q), scale, mask)
        return g.contiguous(g.swap_middle_axes(g.matmul(g.contiguous(g.transpose(v)), weights)))

    def _cache_rows(self, index: int, window: int) -> Tensor:
        cache, segment = self.work[index]
        length, sizes = cache.length(window), (len(segment.tokens),)
        key = "cache rows", index, window
        return self._input(key, I32, sizes, lambda work: work[index][1].positions % length)

    def _mask(self, index: int, window: int) -> Tensor | None:
        cache, segment = self.work[index]
        if segment.attention is Attention.BIDIRECTIONAL:
            return None
        sizes = cache.keys_in_view(segment, window), len(segment.tokens)
        key = "mask", index, window
        return self._input(key, F16, sizes, lambda work: cache.mask(work[index][1], window))

    def _joined(self, name: str, part: Callable[[Segment], NDArray[np.generic]]) -> Tensor:
        def fill(work: Work) -> NDArray[np.generic]:
            return np.concatenate([part(each) for _, each in work], dtype=np.int32)

        return self._input(name, I32, (self.size,), fill)

    def _input(self, key: Hashable, kind: int, sizes: tuple[int, ...], fill: Fill) -> Tensor:
        if key not in self._inputs:
            self._inputs[key] = self.graph.input(kind, *sizes), fill
        return self._inputs[key][0]


class Network(Protocol):
    width: int
    vocabulary_size: int
    layout: CacheLayout
    transposed_embeddings: Sequence[Tensor]  # empty without self-conditioning

    def hidden(self, batch: Batch) -> Tensor:
        """Returns the residual stream after the last layer.

        Where `layout.step_rows` is 0, it runs only `batch.layers`, from `batch.resumed` if given.
        """

    def logits(self, graph: Graph, hidden: Tensor) -> Tensor: ...
