"""The graph that a network adds its layers to: ggml's operations, and the device's fused ones."""

from collections.abc import Hashable
from dataclasses import dataclass

from denoised.runtime.fused import FusedOperations
from denoised.runtime.ggml import Tensor, ggml, header
from denoised.runtime.ggml_graph import GgmlGraph

# Which elements of a head RoPE rotates together.
ROPE_NEIGHBOURS = 0
ROPE_HALVES = 2


@dataclass(frozen=True, kw_only=True)
class Rope:
    mode: int
    base: float
    scale: float = 1.0
    magnitude: float = 1.0
    yarn_context: int = 0  # the length before scaling, where YaRN is used
    divisors: Tensor | None = None
    dimensions: int = 0  # how many of a head's first elements are rotated; 0 is all
    yarn_betas: tuple[float, float] = 32.0, 1.0


class Graph(GgmlGraph):
    def __init__(self, capacity: int, fused: FusedOperations) -> None:
        super().__init__(capacity)
        self._fused = fused
        self.shared: dict[Hashable, Tensor] = {}  # nodes that several others may want
        self.adapter_gate: Tensor | None = None  # 1 for each row that the draft adapter applies to

    def project(
        self, weights: Tensor, x: Tensor, chosen: Tensor | None = None, *, in_f32: bool = False
    ) -> Tensor:
        """Multiplies rows by a matrix, or by those of a stack of experts that each has chosen."""
        return self._fused.project(self, weights, x, chosen, in_f32)

    def rms_norm(self, x: Tensor, epsilon: float, weight: Tensor | None = None) -> Tensor:
        return self._fused.rms_norm(self, x, epsilon, weight)

    def geglu(self, gates: Tensor, x: Tensor) -> Tensor:
        return self._fused.geglu(self, gates, x)

    def geglu_halves(self, x: Tensor) -> Tensor:
        """Gates the second half of each row by its first half."""
        return self._fused.geglu_halves(self, x)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Squeezes each number between minus and plus the cap, with tanh."""
        return self._fused.soft_cap(self, x, cap)

    def sum_rows(self, x: Tensor) -> Tensor:
        return self._fused.sum_rows(self, x)

    def scale_rows(self, x: Tensor, factors: Tensor, origins: Tensor) -> Tensor:
        """Subtracts from each row its origin, and multiplies it by its factor."""
        return self._fused.scale_rows(self, x, factors, origins)

    def weighted_sum(self, parts: Tensor, shares: Tensor) -> Tensor:
        """Takes [width, count, rows] and [1, count, rows], and returns [width, rows]."""
        return self._fused.weighted_sum(self, parts, shares)

    def weighted_sum_of_many(self, parts: Tensor, shares: Tensor) -> Tensor:
        """Sums more parts than a GPU should add one by one. The shares are [count, 1, rows]."""
        return self._fused.weighted_sum_of_many(self, parts, shares)

    def rope(self, x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
        dimensions = rope.dimensions or header(x).ne[0]
        yarn_factor = 1.0 if rope.yarn_context else 0.0
        rotated: Tensor = ggml.rope_ext(
            self.context,
            x,
            positions,
            rope.divisors,
            dimensions,
            rope.mode,
            rope.yarn_context,
            rope.base,
            rope.scale,
            yarn_factor,
            rope.magnitude,
            *rope.yarn_betas,
        )
        return rotated


@dataclass(frozen=True)
class Matrix:
    """Weights that multiply rows: a matrix, or a stack of experts and each row's choice of them."""

    tensor: Tensor

    def __call__(self, g: Graph, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        return g.project(self.tensor, x, chosen)
