"""ggml's attention for one group of a step, against the keys and values in its storage.

Each request has a stream of its own, so no mask stands between its rows and another's keys. That
matters, as a mask does not hide a NaN.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.ggml import F16, F32, I32, Tensor, shape
from denoised.runtime.graph import Graph
from denoised.runtime.groups import Group, GroupShape
from denoised.runtime.kv_cache import Halves
from denoised.steps.arrays import ROW_MULTIPLE, Floats, Ints, padded
from denoised.steps.segment import Attention

# Makes an input of this type and these sizes, which is filled from the group at each step.
NewInput = Callable[[int, tuple[int, ...], Callable[[Group], NDArray[np.generic]]], Tensor]


class GroupAttention:
    def __init__(self, g: Graph, of: GroupShape, new_input: NewInput, *, flash: bool) -> None:
        self._graph, self._shape, self._input, self._flash = g, of, new_input, flash
        windows = of.storage.layout.windows
        self._masks = {window: self._mask(window) for window in windows if of.masked}
        self._key_rows = {
            window: new_input(I32, (of.streams * of.keys_in(window),), partial(_key_rows, window))
            for window in windows
            if of.first_slice is None
        }
        self._to_streams = new_input(I32, (of.streams * of.rows,), _to_streams)
        self._from_streams = new_input(I32, (of.size,), _from_streams)

    def __call__(self, layer: int, q: Tensor, head_size: int, scale: float) -> Tensor:
        """Takes the group's queries and returns its results, both as [all heads, rows]."""
        g, of = self._graph, self._shape
        window, width = of.storage.layout.layers[layer].window, shape(q)[0]
        q = g.get_rows(q, self._to_streams) if of.is_packed else q
        q = g.heads(q, head_size=head_size, rows=of.rows, streams=of.streams, stride=of.rows)
        k = self._in_view(of.storage.keys[layer], window, head_size)
        v = self._in_view(of.storage.values[layer], window, head_size)
        if self._flash:
            result = g.flash_attention(q, k, v, self._masks.get(window), scale)
        else:
            weights = g.softmax(g.matmul_f32(k, q), scale, self._masks.get(window))
            weighted = g.matmul(g.contiguous(g.transpose(v)), weights)
            result = g.contiguous(g.swap_middle_axes(weighted))
        result = g.reshape(result, width, of.streams * of.rows)
        return g.get_rows(result, self._from_streams) if of.is_packed else result

    def _in_view(self, stored: Tensor, window: int, head_size: int) -> Tensor:
        g, of = self._graph, self._shape
        keys, length = of.keys_in(window), of.storage.length(window)
        if of.first_slice is None:
            copy = g.cast(g.get_rows(stored, self._key_rows[window]), F16)
            return g.heads(copy, head_size=head_size, rows=keys, streams=of.streams, stride=keys)
        return g.heads(
            stored,
            head_size=head_size,
            rows=keys,
            streams=of.streams,
            stride=length,
            start=of.first_slice * length,
        )

    def _mask(self, window: int) -> Tensor:
        """The host sends one row for each stream, and the end of the rows if they differ."""
        g, of = self._graph, self._shape
        keys, end = of.keys_in(window), None
        if of.attention is Attention.CAUSAL:
            # In a ring the step's own keys may be anywhere. Elsewhere they are among the last.
            differing = range(0 if window else max(keys - padded(of.rows) - ROW_MULTIPLE, 0), keys)
            end = self._input(F16, (len(differing), of.rows), partial(_causal, window, differing))
            if not differing.start:
                return end
        first = self._input(F16, (keys, 1, 1, of.streams), partial(_first_rows, window))
        mask = g.beside_inputs(g.repeat(first, keys, of.rows, 1, of.streams))
        g.run(mask)
        if of.attention is Attention.BLOCK:
            count = of.streams * of.rows * of.rows
            places = self._input(I32, (count,), _own_places)
            values = self._input(F32, (1, count), _own_values)
            flat = g.reshape(mask, 1, keys * of.rows * of.streams)
            g.run(g.beside_inputs(g.set_rows(flat, values, places)))
        if end:
            g.run(
                g.beside_inputs(g.copy_into(end, g.columns(mask, differing.start, len(differing))))
            )
        return mask


def _first_rows(window: int, group: Group) -> Halves:
    keys = group.shape.keys_in(window)
    rows = np.full((group.shape.streams, keys), -np.inf, np.float16)
    rows[:, 0] = 0  # an empty stream must see something, or it would compute NaN
    for member in group.members:
        rows[member.stream] = member.cache.mask(member.segment, window, range(1), range(keys))
    return rows


def _causal(window: int, keys: range, group: Group) -> Halves:
    (member,) = group.members
    return member.cache.mask(member.segment, window, range(group.shape.rows), keys)


def _own_places(group: Group) -> Ints:
    """Where in the mask each row meets the keys of its own segment. Padding names key 0."""
    of = group.shape
    rows = np.arange(of.streams * of.rows, dtype=np.int32).reshape(of.streams, of.rows, 1)
    places = np.repeat(rows * of.keys_in(0), of.rows, axis=2)
    for member in group.members:
        count = len(member.segment.tokens)
        places[member.stream, :count, :count] += member.segment.positions
    return places


def _own_values(group: Group) -> Floats:
    values = np.zeros((group.shape.streams, group.shape.rows, group.shape.rows), np.float32)
    for member in group.members:
        if (last := member.segment.last_visible) is not None:
            own = values[member.stream, : len(last), : len(last)]
            own[np.arange(len(last)) > last[:, None]] = -np.inf
    return values


def _key_rows(window: int, group: Group) -> Ints:
    """Beyond its last key, a stream repeats that one."""
    rows = np.zeros((group.shape.streams, group.shape.keys_in(window)), np.int32)
    for member in group.members:
        own = np.arange(rows.shape[1]).clip(max=member.segment.kv_length - 1)
        rows[member.stream] = member.cache.first_row(window) + own
    return rows


def _to_streams(group: Group) -> Ints:
    rows = np.zeros((group.shape.streams, group.shape.rows), np.int32)
    for member in group.members:
        count = len(member.segment.tokens)
        rows[member.stream, :count] = np.arange(member.start, member.start + count)
    return rows


def _from_streams(group: Group) -> Ints:
    rows = np.zeros(group.shape.size, np.int32)
    for member in group.members:
        count, first = len(member.segment.tokens), member.stream * group.shape.rows
        rows[member.start : member.start + count] = np.arange(first, first + count)
    return rows
