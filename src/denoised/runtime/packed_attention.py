"""Attention by our CPU kernels: one set of operations for all the requests of a step.

No mask is needed. Each row comes with the range of positions that it may see, and with the
addresses of its own KV cache, so no other request's keys are within its reach.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.ggml import F32, I8, Tensor, shape
from denoised.runtime.graph import Graph
from denoised.runtime.groups import Work
from denoised.runtime.kernels import Kernels
from denoised.runtime.kv_cache import CacheLayout

ROW_FIELDS = 4
# Few queries are shared among threads by spans of their keys, and each span needs room for their
# results. A step whose queries have more numbers than this has enough pieces of work without that.
_MOST_SPLIT_NUMBERS = 1 << 17


class LayerParameters(ctypes.Structure):
    """`Layer` in kernels/attention/pieces.h."""

    _fields_ = (
        ("index", ctypes.c_int),
        ("head_size", ctypes.c_int),
        ("heads", ctypes.c_int),
        ("kv_heads", ctypes.c_int),
        ("scale", ctypes.c_float),
        ("next_piece", ctypes.c_int),
    )


class PackedAttention:
    def __init__(
        self, g: Graph, kernels: Kernels, tables: Sequence[Tensor], *, most_keys: int
    ) -> None:
        """`tables` has an input for each layer, which is to be filled by `row_table`."""
        self._graph = g
        self._kernels = kernels
        self._tables = tables
        self._most_keys = most_keys

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Takes [head size, heads, rows], keeps K and V, and returns [all heads, rows]."""
        g = self._graph
        library = self._kernels.library
        head_size, heads, rows, _ = shape(q)
        table = self._tables[layer]
        parameters = LayerParameters(
            index=layer, head_size=head_size, heads=heads, kv_heads=shape(k)[1], scale=scale
        )
        node = partial(g.custom, parameters=parameters)
        stored = node(library.store_keys_and_values, I8, (1,), table, k, v)
        g.run(stored)
        count = partial_results(
            self._kernels, queries=heads * rows, head_size=head_size, most_keys=self._most_keys
        )
        sizes = (library.partial_bytes(head_size), count)
        partials = node(library.attend, I8, sizes, table, q, stored)
        result = node(library.combine, F32, (head_size, heads, rows), table, partials)
        return g.reshape(result, head_size * heads, rows)


def packed_layout(layout: CacheLayout, kernels: Kernels) -> CacheLayout:
    """Returns the layout that our kernels read, or the same one if a head is too large for them."""
    sizes = [kernels.library.packed_head_bytes(layer.head_size) for layer in layout.layers]
    if not all(sizes):
        return layout
    layers = [
        replace(layer, packed_head=size // 2)
        for layer, size in zip(layout.layers, sizes, strict=True)
    ]
    return replace(layout, layers=layers)


def partial_results(kernels: Kernels, *, queries: int, head_size: int, most_keys: int) -> int:
    """Returns how many partial results to make room for. More queries or keys never need fewer."""
    spans = most_keys // int(kernels.library.span_keys()) + 1
    return 2 * queries + min(queries, _MOST_SPLIT_NUMBERS // head_size) * spans


def row_table(work: Work, window: int) -> NDArray[np.int64]:
    """Returns a `Row` of kernels/attention/pieces.h for each row of the segments."""
    table = np.empty((sum(len(segment.tokens) for _, segment in work), ROW_FIELDS), np.int64)
    start = 0
    for cache, segment in work:
        rows = table[start : start + len(segment.tokens)]
        rows[:, 0] = cache.addresses.ctypes.data
        rows[:, 1] = segment.positions
        rows[:, 2] = segment.first_visible(window)
        rows[:, 3] = segment.visible_ends(window)
        start += len(rows)
    return table
