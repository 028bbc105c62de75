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
    def __init__(self, g: Graph, group: GroupShape, new_input: NewInput, *, flash: bool) -> None:
        self._graph = g
        self._group = group
        self._input = new_input
        self._flash = flash
        self._masks: dict[int, Tensor] = {}
        self._key_rows: dict[int, Tensor] = {}
        for window in group.storage.layout.windows:
            if group.masked:
                self._masks[window] = self._mask(window)
            if group.first_slice is None:
                count = group.streams * group.keys_in(window)
                self._key_rows[window] = new_input(I32, (count,), partial(_key_rows, window))
        self._to_streams = new_input(I32, (group.streams * group.rows,), _to_streams)
        self._from_streams = new_input(I32, (group.size,), _from_streams)

    def __call__(self, layer: int, q: Tensor, head_size: int, scale: float) -> Tensor:
        """Takes the group's queries and returns its results, both as [all heads, rows]."""
        g = self._graph
        group = self._group
        window = group.storage.layout.layers[layer].window
        width = shape(q)[0]
        if group.is_compact:
            q = g.get_rows(q, self._to_streams)
        q = g.heads(
            q, head_size=head_size, rows=group.rows, streams=group.streams, stride=group.rows
        )
        k = self._in_view(group.storage.keys[layer], window, head_size)
        v = self._in_view(group.storage.values[layer], window, head_size)
        mask = self._masks.get(window)
        if self._flash:
            result = g.flash_attention(q, k, v, mask, scale)
        else:
            weights = g.softmax(g.matmul_f32(k, q), scale, mask)
            weighted = g.matmul(g.contiguous(g.transpose(v)), weights)
            result = g.contiguous(g.swap_middle_axes(weighted))
        result = g.reshape(result, width, group.streams * group.rows)
        if group.is_compact:
            result = g.get_rows(result, self._from_streams)
        return result

    def _in_view(self, stored: Tensor, window: int, head_size: int) -> Tensor:
        """Returns the keys or the values that the group's streams may see."""
        g = self._graph
        group = self._group
        keys = group.keys_in(window)
        heads = partial(g.heads, head_size=head_size, rows=keys, streams=group.streams)
        if group.first_slice is None:
            copy = g.cast(g.get_rows(stored, self._key_rows[window]), F16)
            return heads(copy, stride=keys)
        length = group.storage.length(window)
        return heads(stored, stride=length, start=group.first_slice * length)

    def _mask(self, window: int) -> Tensor:
        """Builds a mask on the device, from one row for each stream and the parts that differ."""
        if self._group.attention is Attention.CAUSAL:
            return self._causal_mask(window)
        mask = self._repeated_first_rows(window)
        if self._group.attention is Attention.BLOCK:
            self._write_own_keys(mask)
        return mask

    def _repeated_first_rows(self, window: int) -> Tensor:
        g = self._graph
        group = self._group
        keys = group.keys_in(window)
        first_rows = self._input(F16, (keys, 1, 1, group.streams), partial(_first_rows, window))
        mask = g.beside_inputs(g.repeat(first_rows, keys, group.rows, 1, group.streams))
        g.run(mask)
        return mask

    def _causal_mask(self, window: int) -> Tensor:
        g = self._graph
        rows = self._group.rows
        keys = self._group.keys_in(window)
        # Rows differ only at the step's own keys. In a ring those may be anywhere, and in a global
        # layer they are among the last.
        start = 0 if window else max(keys - padded(rows) - ROW_MULTIPLE, 0)
        columns = range(start, keys)
        differing = self._input(F16, (len(columns), rows), partial(_causal, window, columns))
        if start == 0:
            return differing
        mask = self._repeated_first_rows(window)
        g.run(g.beside_inputs(g.copy_into(differing, g.columns(mask, start, len(columns)))))
        return mask

    def _write_own_keys(self, mask: Tensor) -> None:
        """Writes into a mask which keys of its own segment each row may see."""
        g = self._graph
        keys, rows, _, streams = shape(mask)
        count = streams * rows * rows
        places = self._input(I32, (count,), _own_places)
        values = self._input(F32, (1, count), _own_values)
        flat = g.reshape(mask, 1, keys * rows * streams)
        g.run(g.beside_inputs(g.set_rows(flat, values, places)))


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
    """Returns where in the mask each row meets the keys of its segment. Padding names key 0."""
    streams = group.shape.streams
    rows = group.shape.rows
    row_starts = np.arange(streams * rows, dtype=np.int32) * group.shape.keys_in(0)
    places = np.repeat(row_starts.reshape(streams, rows, 1), rows, axis=2)
    for member in group.members:
        count = len(member.segment.tokens)
        places[member.stream, :count, :count] += member.segment.positions
    return places


def _own_values(group: Group) -> Floats:
    values = np.zeros((group.shape.streams, group.shape.rows, group.shape.rows), np.float32)
    for member in group.members:
        last = member.segment.last_visible
        if last is not None:
            own = values[member.stream, : len(last), : len(last)]
            own[np.arange(len(last)) > last[:, None]] = -np.inf
    return values


def _key_rows(window: int, group: Group) -> Ints:
    """Returns the storage's row for each key in view. A stream is padded with its last key."""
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
        count = len(member.segment.tokens)
        first = member.stream * group.shape.rows
        rows[member.start : member.start + count] = np.arange(first, first + count)
    return rows
