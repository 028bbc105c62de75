"""The table of fused operations for a CPU that runs our kernels."""

from ctypes import CDLL, c_float
from dataclasses import replace
from functools import partial

from denoised.runtime.fused import PLAIN, FusedOperations
from denoised.runtime.ggml import F32, Tensor, header, shape
from denoised.runtime.ggml_graph import GgmlGraph


def cpu_operations(library: CDLL) -> FusedOperations:
    """Takes the build of kernels/library.cpp for one instruction set."""
    return replace(
        PLAIN,
        project=partial(_project, library),
        rms_norm=partial(_rms_norm, library),
        geglu=partial(_geglu, library),
        geglu_halves=partial(_geglu_halves, library),
        soft_cap=partial(_soft_cap, library),
        sum_rows=partial(_sum_rows, library),
        scale_rows=partial(_scale_rows, library),
        weighted_sum=partial(_weighted_sum, library),
        weighted_sum_of_many=partial(_weighted_sum_of_many, library),
    )


def _project(
    library: CDLL, g: GgmlGraph, weights: Tensor, x: Tensor, chosen: Tensor | None, in_f32: bool
) -> Tensor:
    inputs, outputs = shape(weights)[:2]
    if not library.has_float_product(header(weights).type, inputs):
        return PLAIN.project(g, weights, x, chosen, in_f32)
    if chosen:
        sizes = (outputs, *shape(chosen)[:2])
        return g.custom(library.float_product, F32, sizes, weights, x, chosen)
    sizes = (outputs, *shape(x)[1:3])
    return g.custom(library.float_product, F32, sizes, weights, x)


def _rms_norm(
    library: CDLL, g: GgmlGraph, x: Tensor, epsilon: float, weight: Tensor | None
) -> Tensor:
    sources = [x, weight] if weight else [x]
    return g.custom(library.rms_norm, F32, shape(x), *sources, parameters=c_float(epsilon))


def _geglu(library: CDLL, g: GgmlGraph, gates: Tensor, x: Tensor) -> Tensor:
    return g.custom(library.geglu, F32, shape(x), gates, x)


def _geglu_halves(library: CDLL, g: GgmlGraph, x: Tensor) -> Tensor:
    width, count, rows, _ = shape(x)
    half = width // 2
    matrix = g.reshape(x, width, count * rows)
    gated = _geglu(library, g, g.columns(matrix, 0, half), g.columns(matrix, half, half))
    return g.reshape(gated, half, count, rows)


def _soft_cap(library: CDLL, g: GgmlGraph, x: Tensor, cap: float) -> Tensor:
    return g.custom(library.soft_cap, F32, shape(x), x, parameters=c_float(cap))


def _sum_rows(library: CDLL, g: GgmlGraph, x: Tensor) -> Tensor:
    return g.custom(library.sum_rows, F32, (1, *shape(x)[1:]), x)


def _scale_rows(library: CDLL, g: GgmlGraph, x: Tensor, factors: Tensor, origins: Tensor) -> Tensor:
    return g.custom(library.scale_rows, F32, shape(x), x, factors, origins)


def _weighted_sum(library: CDLL, g: GgmlGraph, parts: Tensor, shares: Tensor) -> Tensor:
    width, _, rows, _ = shape(parts)
    return g.custom(library.weighted_sum, F32, (width, rows), parts, shares)


def _weighted_sum_of_many(library: CDLL, g: GgmlGraph, parts: Tensor, shares: Tensor) -> Tensor:
    _, count, rows, _ = shape(parts)
    return _weighted_sum(library, g, parts, g.reshape(shares, 1, count, rows))
