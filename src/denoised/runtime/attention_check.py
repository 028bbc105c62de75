"""Our attention outside any model, and its plain form, for `denoised check` and the tests."""

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.devices import cpu
from denoised.runtime.ggml import F32, I64
from denoised.runtime.groups import Work
from denoised.runtime.kernels import Kernels
from denoised.runtime.kv_cache import CacheLayout, KVStorage, LayerCache
from denoised.runtime.packed_attention import ROW_FIELDS, PackedAttention, packed_layout, row_table
from denoised.runtime.placement import Placement
from denoised.runtime.runner import GgmlBackends, GraphRunner, Inputs
from denoised.steps.arrays import Floats
from denoised.steps.segment import Attention, Segment

_CHUNK = 256
_CHUNKS = 6  # enough for several spans of keys, and to go round a ring
_COMPARED_ROWS = 8  # of the last chunk
_NODES = 16


@dataclass(frozen=True)
class Heads:
    """Queries, keys and values, each as [positions, heads, head size]."""

    queries: Floats
    keys: Floats
    values: Floats

    def __getitem__(self, positions: slice) -> "Heads":
        return Heads(self.queries[positions], self.keys[positions], self.values[positions])


def one_layer_storage(
    kernels: Kernels, layer: LayerCache, *, tokens: int, step_rows: int, slices: int = 1
) -> KVStorage:
    layout = packed_layout(CacheLayout(layers=[layer], step_rows=step_rows), kernels)
    storage = KVStorage(layout, Placement((cpu(), cpu())), tokens=tokens, slices=slices)
    storage.store.allocate()
    return storage


def our_attention(kernels: Kernels, work: Work, heads: Heads, scale: float, threads: int) -> Floats:
    """Takes the heads of the segments' rows. The caches keep their keys and values."""
    first_cache, _ = work[0]
    storage = first_cache.storage
    arrays = heads.queries, heads.keys, heads.values
    with ExitStack() as cleanup:
        backends = GgmlBackends(Placement(()), threads, kernels)
        cleanup.callback(backends.free)
        runner = GraphRunner(backends, [cpu()], _NODES)
        cleanup.callback(runner.free)
        g = runner.new_graph()
        q, k, v = (g.input(F32, *array.shape[::-1]) for array in arrays)
        table = g.input(I64, ROW_FIELDS, len(heads.queries))
        rows = row_table(work, storage.layout.layers[0].window)
        attend = PackedAttention(g, kernels, [table], most_keys=storage.tokens)
        result = g.output(attend(0, q, k, v, scale))
        runner.allocate()
        inputs: Inputs = [
            (q, heads.queries.view),
            (k, heads.keys.view),
            (v, heads.values.view),
            (table, rows.view),
        ]
        (found,) = runner.compute(inputs, [result])
    return found.reshape(heads.queries.shape)


def plain_attention(
    heads: Heads, position: int, visible: slice, scale: float
) -> NDArray[np.float64]:
    """Returns one position's result as [heads, head size], in doubles."""
    keys = heads.keys[visible].astype(np.float64).transpose(1, 2, 0)
    values = heads.values[visible].astype(np.float64).transpose(1, 0, 2)
    queries = heads.queries[position].reshape(len(keys), -1, keys.shape[1])
    scores = scale * (queries @ keys)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    result: NDArray[np.float64] = weights @ values / weights.sum(axis=-1, keepdims=True)
    return result.reshape(heads.queries[position].shape)


def attention_error(kernels: Kernels, layer: LayerCache, threads: int) -> float:
    """Prefills random heads of this layer's size. Returns the worst relative error."""
    tokens = _CHUNK * _CHUNKS
    scale = layer.head_size**-0.5
    rng = np.random.default_rng(0)
    sizes = (3, tokens, layer.heads, layer.head_size)
    queries, keys, values = rng.standard_normal(sizes, np.float32)
    heads = Heads(queries, keys, values)
    storage = one_layer_storage(kernels, layer, tokens=tokens, step_rows=_CHUNK)
    (cache,) = storage.contexts()
    try:
        for start in range(0, tokens, _CHUNK):
            zeros = np.zeros(_CHUNK, np.int32)
            chunk = Segment(
                tokens=zeros,
                start=start,
                kv_length=start + _CHUNK,
                attention=Attention.CAUSAL,
                outputs=zeros[:0],
            )
            own = heads[start : start + _CHUNK]
            found = our_attention(kernels, [(cache, chunk)], own, scale, threads)
    finally:
        cache.free()
    errors = []
    for row in range(0, _CHUNK, _CHUNK // _COMPARED_ROWS):
        visible = slice(
            chunk.first_visible(layer.window)[row], chunk.visible_ends(layer.window)[row]
        )
        expected = plain_attention(heads, chunk.start + row, visible, scale)
        errors.append(np.abs(found[row] - expected).max() / np.abs(expected).max())
    return float(np.max(errors))
