"""The operations that a device may compute in a way of its own, and their plain-ggml form.

A device's table is `PLAIN` with some entries replaced. The tests compare every replaced entry with
the plain one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import gcd

from denoised.runtime.ggml import Tensor, ggml, header, shape
from denoised.runtime.ggml_graph import GgmlGraph

_FUSED_PARTS = 8  # CUDA fuses a weighted sum of up to 15


@dataclass(frozen=True, kw_only=True)
class FusedOperations:
    """How one kind of device computes each operation. `Graph` says what each one means."""

    project: Callable[[GgmlGraph, Tensor, Tensor, Tensor | None, bool], Tensor]
    rms_norm: Callable[[GgmlGraph, Tensor, float, Tensor | None], Tensor]
    geglu: Callable[[GgmlGraph, Tensor, Tensor], Tensor]
    geglu_halves: Callable[[GgmlGraph, Tensor], Tensor]
    soft_cap: Callable[[GgmlGraph, Tensor, float], Tensor]
    sum_rows: Callable[[GgmlGraph, Tensor], Tensor]
    scale_rows: Callable[[GgmlGraph, Tensor, Tensor, Tensor], Tensor]
    weighted_sum: Callable[[GgmlGraph, Tensor, Tensor], Tensor]
    weighted_sum_of_many: Callable[[GgmlGraph, Tensor, Tensor], Tensor]


def _project(
    g: GgmlGraph, weights: Tensor, x: Tensor, chosen: Tensor | None, in_f32: bool
) -> Tensor:
    if chosen:
        return Tensor(ggml.mul_mat_id(g.context, weights, x, chosen))
    return g.matmul_f32(weights, x) if in_f32 else g.matmul(weights, x)


def _rms_norm(g: GgmlGraph, x: Tensor, epsilon: float, weight: Tensor | None) -> Tensor:
    normed = Tensor(ggml.rms_norm(g.context, x, epsilon))
    return g.mul(normed, weight) if weight else normed


def _geglu(g: GgmlGraph, gates: Tensor, x: Tensor) -> Tensor:
    return Tensor(ggml.geglu_split(g.context, gates, x))


def _geglu_halves(g: GgmlGraph, x: Tensor) -> Tensor:
    return Tensor(ggml.geglu(g.context, x))


def _soft_cap(g: GgmlGraph, x: Tensor, cap: float) -> Tensor:
    squeezed = ggml.tanh(g.context, g.scale(x, 1 / cap))
    return g.scale(squeezed, cap)


def _sum_rows(g: GgmlGraph, x: Tensor) -> Tensor:
    return Tensor(ggml.sum_rows(g.context, x))


def _scale_rows(g: GgmlGraph, x: Tensor, factors: Tensor, origins: Tensor) -> Tensor:
    return g.mul(g.sub(x, origins), factors)


def _weighted_sum(g: GgmlGraph, parts: Tensor, shares: Tensor) -> Tensor:
    # CUDA fuses only this form into one kernel: a product, and a chain of additions of its views.
    width, count, rows, _ = shape(parts)
    weighted = g.mul(parts, shares)
    part_stride, row_stride = header(weighted).nb[1:3]
    views = [
        Tensor(ggml.view_2d(g.context, weighted, width, rows, row_stride, index * part_stride))
        for index in range(count)
    ]
    return reduce(g.add, views)


def _weighted_sum_of_many(g: GgmlGraph, parts: Tensor, shares: Tensor) -> Tensor:
    width, count, rows, _ = shape(parts)
    at_once = gcd(count, _FUSED_PARTS)
    sums = count // at_once
    parts = g.reshape(parts, width, at_once, sums * rows)
    partial_sums = _weighted_sum(g, parts, g.reshape(shares, 1, at_once, sums * rows))
    side_by_side = g.reshape(partial_sums, width * sums, rows)
    return reduce(g.add, g.split_columns(side_by_side, [width] * sums))


PLAIN = FusedOperations(
    project=_project,
    rms_norm=_rms_norm,
    geglu=_geglu,
    geglu_halves=_geglu_halves,
    soft_cap=_soft_cap,
    sum_rows=_sum_rows,
    scale_rows=_scale_rows,
    weighted_sum=_weighted_sum,
    weighted_sum_of_many=_weighted_sum_of_many,
)
