"""A step's rows as a family's network sees them: joined for products, in groups for attention."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.attention import GroupAttention
from denoised.runtime.ggml import F32, I32, I64, Tensor, shape
from denoised.runtime.graph import Graph
from denoised.runtime.groups import Group, GroupShape, Member
from denoised.runtime.kernels import Kernels
from denoised.runtime.kv_cache import CacheLayout
from denoised.runtime.packed_attention import ROW_FIELDS, PackedAttention, row_table
from denoised.steps.arrays import Floats, Ints, rounded_up
from denoised.steps.segment import Attention, Segment

Groups = Sequence[Group]
Fill = Callable[[Groups], NDArray[np.generic]]

_NARROWING = 32


class Attend(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Takes [head size, heads, rows], keeps K and V, and returns [all heads, rows]."""


class BatchShape(NamedTuple):
    """Steps of equal shape run the same graph, with other inputs."""

    groups: tuple[GroupShape, ...]
    layers: range  # all, unless the pass is cut
    needs_logits: bool
    narrowed: int  # the rows that the last layer keeps, or 0 for all

    @classmethod
    def of(cls, groups: Groups, layers: range, *, may_narrow: bool) -> "BatchShape":
        shapes = tuple(group.shape for group in groups)
        outputs = sum(len(each.segment.outputs) for group in groups for each in group.members)
        kept = rounded_up(outputs, _NARROWING)
        may_narrow &= not any(each.drafting for each in shapes)
        narrows = may_narrow and 2 * kept <= sum(each.size for each in shapes)
        return cls(shapes, layers, outputs > 0, kept * narrows)


class Batch:
    def __init__(
        self, graph: Graph, of: BatchShape, kernels: Kernels | None, *, flash: bool
    ) -> None:
        """With `kernels`, attention is ours. Otherwise it is ggml's."""
        self.graph, self.layers, self._shape = graph, of.layers, of
        self.resumed: Tensor | None = None  # the residual stream before the first of the layers
        self._starts = [0, *accumulate(group.size for group in of.groups)]
        self.size = self._starts[-1]
        self._inputs: list[tuple[Tensor, Fill]] = []
        self._narrowed = False
        self.positions = self._by_row(slice(None), lambda each: each.segment.positions, 0)
        if any(group.drafting for group in of.groups):
            graph.adapter_gate = self.factors(_drafting)
        self.attend = self._our_attention(kernels) if kernels else self._ggml_attention(flash)

    def inputs(self, groups: Groups) -> Iterator[tuple[Tensor, Callable[[], NDArray[np.generic]]]]:
        """Yields each input, and a function that gives its values for this step."""
        return ((tensor, partial(fill, groups)) for tensor, fill in self._inputs)

    def embeddings(self, table: Tensor, *, on_host: bool = True) -> Tensor:
        """Looks up the step's tokens. A table that is not on the host is on the first device."""
        tokens = self.graph.input(I32, self.size, on_host=on_host)
        self._inputs.append((tokens, partial(_joined, lambda each: each.segment.tokens, 0)))
        return self.graph.get_rows(table, tokens)

    def factors(self, values: Callable[[Segment], Floats]) -> Tensor:
        """An input of one number for each row, which all that give the same function share."""

        def fill(groups: Groups) -> NDArray[Any]:
            return _joined(lambda member: values(member.segment), 0, groups, np.float32)

        if values not in self.graph.shared:
            self.graph.shared[values] = self._input(F32, (1, self.size), fill)
        return self.graph.shared[values]

    def narrow(self, x: Tensor) -> Tensor:
        """After the last attention, only the rows that need logits need to go on."""
        if not (size := self._shape.narrowed):
            return x
        self._narrowed = True
        kept = self._input(I32, (size,), lambda groups: np.resize(self._outputs(groups), size))
        return self.graph.get_rows(x, kept)

    def outputs(self, groups: Groups) -> Ints:
        """Which of the last layer's rows need logits, in the order of the work."""
        rows = self._outputs(groups)
        return np.arange(len(rows), dtype=np.int32) if self._narrowed else rows

    def by_attention(self, x: Tensor, change: Callable[[Attention, Tensor], Tensor]) -> Tensor:
        """Changes the rows of each kind of attention in a way of their own."""
        parts = [
            change(self._shape.groups[run.start].attention, self._rows(x, run))
            for run in self._runs(lambda group: group.attention)
        ]
        return self.graph.concat(parts, axis=1)

    def conditioned(self, x: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Changes conditioned rows by their soft embeddings. Others may be given zeros for them."""
        g, parts = self.graph, []
        for run in self._runs(lambda group: group.conditioned):
            own = self._rows(x, run)
            if self._shape.groups[run.start].conditioned:
                soft = [self._soft(index) for index in range(run.start, run.stop)]
                own = change(own, g.concat(soft, axis=1))
            parts.append(own)
        return g.concat(parts, axis=1)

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
        g, groups = self.graph, self._shape.groups
        attentions = [
            GroupAttention(g, group, partial(self._for_group, index), flash=flash)
            for index, group in enumerate(groups)
        ]
        cache_rows = [
            (run, {w: self._rows_to_write(run, w) for w in groups[0].storage.layout.windows})
            for run in self._runs(lambda group: group.storage)
        ]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            head_size = shape(q)[0]
            g.run(q, k, v)
            q, k, v = (g.reshape(x, head_size * shape(x)[1], self.size) for x in (q, k, v))
            for run, by_window in cache_rows:
                storage = groups[run.start].storage
                rows = by_window[storage.layout.layers[layer].window]
                g.run(g.set_rows(storage.keys[layer], self._rows(k, run), rows))
                g.run(g.set_rows(storage.values[layer], self._rows(v, run), rows))
            results = [
                attention(layer, self._rows(q, slice(index, index + 1)), head_size, scale)
                for index, attention in enumerate(attentions)
            ]
            return g.concat(results, axis=1)

        return attend

    def _runs(self, key: Callable[[GroupShape], Hashable]) -> list[slice]:
        """The stretches of neighbouring groups that have the same key."""
        lengths = (len(list(same)) for _, same in groupby(self._shape.groups, key))
        ends = list(accumulate(lengths))
        return list(map(slice, [0, *ends], ends))

    def _rows(self, x: Tensor, run: slice) -> Tensor:
        start = self._starts[run.start]
        return self.graph.rows(x, start, self._starts[run.stop] - start)

    def _outputs(self, groups: Groups) -> Ints:
        rows = {
            member.index_in_work: start + member.start + member.segment.outputs
            for start, group in zip(self._starts, groups, strict=False)
            for member in group.members
        }
        return np.concatenate([rows[index] for index in sorted(rows)], dtype=np.int32)

    def _rows_to_write(self, run: slice, window: int) -> Tensor:
        storage = self._shape.groups[run.start].storage
        length = storage.length(window)

        def rows(member: Member) -> Ints:
            own: Ints = member.cache.first_row(window) + member.segment.positions % length
            return own

        return self._by_row(run, rows, padding=storage.slices * length)

    def _soft(self, index: int) -> Tensor:
        storage = self._shape.groups[index].storage
        zeros = storage.slices * storage.layout.step_rows

        def rows(member: Member) -> Ints:
            own = member.segment.positions - member.segment.start + member.cache.first_soft_row
            return own if member.segment.conditioned else np.full_like(own, zeros)

        assert storage.soft
        return self.graph.get_rows(storage.soft, self._by_row(slice(index, index + 1), rows, zeros))

    def _by_row(self, run: slice, values: Callable[[Member], Ints], padding: int) -> Tensor:
        size = sum(group.size for group in self._shape.groups[run])
        return self._input(I32, (size,), lambda groups: _joined(values, padding, groups[run]))

    def _for_group(
        self,
        index: int,
        kind: int,
        sizes: tuple[int, ...],
        fill: Callable[[Group], NDArray[np.generic]],
    ) -> Tensor:
        return self._input(kind, sizes, lambda groups: fill(groups[index]))

    def _input(self, kind: int, sizes: tuple[int, ...], fill: Fill) -> Tensor:
        self._inputs.append((self.graph.input(kind, *sizes), fill))
        return self._inputs[-1][0]


def _row_table(window: int, groups: Groups) -> NDArray[np.int64]:
    members = [member for group in groups for member in group.members]
    return row_table([(member.cache, member.segment) for member in members], window)


def _drafting(segment: Segment) -> Floats:
    return (np.arange(len(segment.tokens))[::-1] < segment.draft_rows).astype(np.float32)


def _joined(
    values: Callable[[Member], NDArray[Any]], padding: int, groups: Groups, kind: type = np.int32
) -> NDArray[Any]:
    rows: NDArray[Any] = np.full(sum(group.shape.size for group in groups), padding, kind)
    start = 0
    for group in groups:
        for member in group.members:
            own = values(member)
            rows[start + member.start :][: len(own)] = own
        start += group.shape.size
    return rows


class Network(Protocol):
    width: int
    vocabulary_size: int
    layout: CacheLayout
    conditioning_table: Tensor | None  # the embeddings, if the model has self-conditioning

    def hidden(self, batch: Batch) -> Tensor:
        """Returns the residual stream after the last layer.

        Where `layout.step_rows` is 0, it runs only `batch.layers`, from `batch.resumed` if given.
        """

    def logits(self, graph: Graph, hidden: Tensor) -> Tensor: ...
