"""A step's rows as a family's network sees them: joined for products, in groups for attention."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.attention import GroupAttention
from denoised.runtime.ggml import F32, I32, I64, Tensor, shape
from denoised.runtime.given_embeddings import given_values, selected_rows
from denoised.runtime.graph import Graph
from denoised.runtime.groups import Group, GroupShape, Member
from denoised.runtime.kernels import Kernels
from denoised.runtime.packed_attention import ROW_FIELDS, PackedAttention, row_table
from denoised.steps.arrays import Floats, Ints, rounded_up
from denoised.steps.segment import Attention, Segment

Groups = Sequence[Group]
Fill = Callable[[Groups], NDArray[np.generic]]  # gives an input's values for a step

_NARROWED_MULTIPLE = 32


class Attend(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Takes [head size, heads, rows], keeps K and V, and returns [all heads, rows]."""


class BatchShape(NamedTuple):
    """Steps of equal shape run the same graph, with other inputs."""

    groups: tuple[GroupShape, ...]
    layers: range  # all, unless the pass is cut
    has_embeddings: bool  # a segment gives some rows' embeddings, and the first layer runs
    needs_logits: bool
    narrowed: int  # the rows that the last layer keeps, or 0 for all

    @classmethod
    def of(cls, groups: Groups, layers: range, *, may_narrow: bool) -> "BatchShape":
        rows = 0
        outputs = 0
        drafting = False
        has_embeddings = False
        for group in groups:
            rows += group.shape.size
            drafting |= group.shape.drafting
            for member in group.members:
                outputs += len(member.segment.outputs)
                if member.segment.embeddings:
                    has_embeddings = True
        kept = rounded_up(outputs, _NARROWED_MULTIPLE)
        narrows = may_narrow and not drafting and 2 * kept <= rows
        return cls(
            groups=tuple(group.shape for group in groups),
            layers=layers,
            has_embeddings=has_embeddings and layers.start == 0,
            needs_logits=outputs > 0,
            narrowed=kept if narrows else 0,
        )


class Batch:
    """A `span` in here is a slice of the groups, and so stands for neighbouring rows."""

    def __init__(
        self, graph: Graph, batch_shape: BatchShape, kernels: Kernels | None, *, flash: bool
    ) -> None:
        """With `kernels`, attention is ours. Otherwise it is ggml's."""
        self.graph = graph
        self.layers = batch_shape.layers
        self.resumed: Tensor | None = None  # the residual stream before the first of the layers
        self._shape = batch_shape
        self._starts = [0, *accumulate(group.size for group in batch_shape.groups)]
        self.size = self._starts[-1]
        self._inputs: list[tuple[Tensor, Fill]] = []
        self._is_narrowed = False
        self.positions = self._by_row(slice(None), _positions, padding=0)
        if any(group.drafting for group in batch_shape.groups):
            graph.adapter_gate = self.factors(_draft_gate)
        self.attend = self._our_attention(kernels) if kernels else self._ggml_attention(flash)

    def inputs(self, groups: Groups) -> Iterator[tuple[Tensor, Callable[[], NDArray[np.generic]]]]:
        """Yields each input, and a function that gives its values for this step."""
        for tensor, fill in self._inputs:
            yield tensor, partial(fill, groups)

    def embeddings(self, table: Tensor, *, on_host: bool = True, scale: float = 1.0) -> Tensor:
        """Returns each row's embedding: its segment's own if it has one, or else its token's.

        Only the table's rows are scaled. A table that is not on the host is on the first device.
        """
        g = self.graph
        tokens = g.input(I32, self.size, on_host=on_host)
        self._inputs.append((tokens, lambda groups: _joined(groups, _tokens, padding=0)))
        x = g.get_rows(table, tokens)
        if scale != 1:
            x = g.scale(x, scale)
        if not self._shape.has_embeddings:
            return x
        # Rows are selected and not masked, so that a placeholder token's embedding may be anything.
        width = shape(x)[0]
        given = self._input(F32, (width, self.size), partial(given_values, self.size, width))
        selected = self._input(I32, (self.size,), partial(selected_rows, self.size))
        return g.get_rows(g.concat([x, given], axis=1), selected)

    def factors(self, values: Callable[[Segment], Floats]) -> Tensor:
        """Returns an input of one number for each row. Equal functions share one input."""

        def fill(groups: Groups) -> NDArray[Any]:
            return _joined(
                groups, lambda member: values(member.segment), padding=0, kind=np.float32
            )

        if values not in self.graph.shared:
            self.graph.shared[values] = self._input(F32, (1, self.size), fill)
        return self.graph.shared[values]

    def narrow(self, x: Tensor) -> Tensor:
        """Drops the rows that need no logits, which is safe after the last attention."""
        size = self._shape.narrowed
        if not size:
            return x
        self._is_narrowed = True
        kept = self._input(I32, (size,), lambda groups: np.resize(self._outputs(groups), size))
        return self.graph.get_rows(x, kept)

    def outputs(self, groups: Groups) -> Ints:
        """Returns which of the last layer's rows need logits, in the order of the work."""
        rows = self._outputs(groups)
        return np.arange(len(rows), dtype=np.int32) if self._is_narrowed else rows

    def by_attention(self, x: Tensor, change: Callable[[Attention, Tensor], Tensor]) -> Tensor:
        """Changes the rows of each kind of attention in a way of their own."""
        parts = []
        for span in self._spans(lambda group: group.attention):
            attention = self._shape.groups[span.start].attention
            parts.append(change(attention, self._rows(x, span)))
        return self.graph.concat(parts, axis=1)

    def conditioned(self, x: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Changes conditioned rows by their soft embeddings. Others may be given zeros for them."""
        parts = []
        for span in self._spans(lambda group: group.conditioned):
            rows = self._rows(x, span)
            if self._shape.groups[span.start].conditioned:
                soft = [self._soft_embeddings(index) for index in range(span.start, span.stop)]
                rows = change(rows, self.graph.concat(soft, axis=1))
            parts.append(rows)
        return self.graph.concat(parts, axis=1)

    def _our_attention(self, kernels: Kernels) -> Attend:
        first = self._shape.groups[0]
        layout = first.storage.layout
        by_window = {
            window: self._input(I64, (ROW_FIELDS, self.size), partial(_row_table, window))
            for window in layout.windows
        }
        tables = [by_window[layer.window] for layer in layout.layers]
        return PackedAttention(self.graph, kernels, tables, most_keys=first.keys)

    def _ggml_attention(self, flash: bool) -> Attend:
        g = self.graph
        groups = self._shape.groups
        layout = groups[0].storage.layout
        attentions = [
            GroupAttention(g, group, partial(self._group_input, index), flash=flash)
            for index, group in enumerate(groups)
        ]
        writes = []
        for span in self._spans(lambda group: group.storage):
            by_window = {window: self._cache_rows(span, window) for window in layout.windows}
            writes.append((span, by_window))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            head_size = shape(q)[0]
            g.run(q, v, k)  # a GPU fuses the keys' RoPE with their storing, if that comes next
            q, k, v = (g.join_heads(x) for x in (q, k, v))
            for span, by_window in writes:
                storage = groups[span.start].storage
                cache_rows = by_window[layout.layers[layer].window]
                g.run(g.set_rows(storage.keys[layer], self._rows(k, span), cache_rows))
                g.run(g.set_rows(storage.values[layer], self._rows(v, span), cache_rows))
            results = [
                attention(layer, self._rows(q, slice(index, index + 1)), head_size, scale)
                for index, attention in enumerate(attentions)
            ]
            return g.concat(results, axis=1)

        return attend

    def _spans(self, key: Callable[[GroupShape], Hashable]) -> Iterator[slice]:
        """Yields the spans of neighbouring groups that have the same key."""
        start = 0
        for _, alike in groupby(self._shape.groups, key):
            stop = start + len(list(alike))
            yield slice(start, stop)
            start = stop

    def _rows(self, x: Tensor, span: slice) -> Tensor:
        start = self._starts[span.start]
        return self.graph.rows(x, start, self._starts[span.stop] - start)

    def _outputs(self, groups: Groups) -> Ints:
        rows = {}
        for start, group in zip(self._starts, groups, strict=False):
            for member in group.members:
                rows[member.index_in_work] = start + member.start + member.segment.outputs
        return np.concatenate([rows[index] for index in sorted(rows)], dtype=np.int32)

    def _cache_rows(self, span: slice, window: int) -> Tensor:
        """Returns an input with the row of the storage that each row writes its K/V to."""
        storage = self._shape.groups[span.start].storage
        length = storage.length(window)
        spare_row = storage.slices * length

        def rows_of(member: Member) -> Ints:
            rows: Ints = member.cache.first_row(window) + member.segment.positions % length
            return rows

        return self._by_row(span, rows_of, padding=spare_row, kind=I64)  # as that fusion needs

    def _soft_embeddings(self, index: int) -> Tensor:
        """Returns those that the last step kept for a group's rows."""
        storage = self._shape.groups[index].storage
        row_of_zeros = storage.slices * storage.layout.step_rows

        def rows_of(member: Member) -> Ints:
            count = len(member.segment.tokens)
            if not member.segment.conditioned:
                return np.full(count, row_of_zeros, np.int32)
            first = member.cache.first_soft_row
            return np.arange(first, first + count, dtype=np.int32)

        assert storage.soft
        rows = self._by_row(slice(index, index + 1), rows_of, padding=row_of_zeros)
        return self.graph.get_rows(storage.soft, rows)

    def _by_row(
        self, span: slice, values: Callable[[Member], Ints], *, padding: int, kind: int = I32
    ) -> Tensor:
        """Returns an input of one whole number for each row of a span."""
        size = sum(group.size for group in self._shape.groups[span])
        numbers = np.int64 if kind == I64 else np.int32
        return self._input(
            kind,
            (size,),
            lambda groups: _joined(groups[span], values, padding=padding, kind=numbers),
        )

    def _group_input(
        self,
        index: int,
        kind: int,
        sizes: tuple[int, ...],
        fill: Callable[[Group], NDArray[np.generic]],
    ) -> Tensor:
        return self._input(kind, sizes, lambda groups: fill(groups[index]))

    def _input(self, kind: int, sizes: tuple[int, ...], fill: Fill) -> Tensor:
        tensor = self.graph.input(kind, *sizes)
        self._inputs.append((tensor, fill))
        return tensor


def _tokens(member: Member) -> Ints:
    return member.segment.tokens


def _positions(member: Member) -> Ints:
    return member.segment.positions


def _row_table(window: int, groups: Groups) -> NDArray[np.int64]:
    work = [(member.cache, member.segment) for group in groups for member in group.members]
    return row_table(work, window)


def _draft_gate(segment: Segment) -> Floats:
    rows = len(segment.tokens)
    gate = np.zeros(rows, np.float32)
    gate[max(rows - segment.draft_rows, 0) :] = 1
    return gate


def _joined(
    groups: Groups,
    values: Callable[[Member], NDArray[Any]],
    *,
    padding: int,
    kind: type = np.int32,
) -> NDArray[Any]:
    """Returns a number for each row of the groups: its member's, or else `padding`."""
    rows: NDArray[Any] = np.full(sum(group.shape.size for group in groups), padding, kind)
    group_start = 0
    for group in groups:
        for member in group.members:
            own = values(member)
            start = group_start + member.start
            rows[start : start + len(own)] = own
        group_start += group.shape.size
    return rows
