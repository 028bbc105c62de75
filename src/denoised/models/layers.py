"""Layers that families share. Each takes its weights in `__init__`; a call adds to the graph."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from denoised.errors import UnsupportedByGraph
from denoised.models.hyperparameters import Hyperparameters
from denoised.runtime.batch import Batch
from denoised.runtime.ggml import Tensor
from denoised.runtime.graph import Graph, Matrix, Rope
from denoised.runtime.kv_cache import LayerCache
from denoised.runtime.weights import Weights
from denoised.steps.arrays import Floats
from denoised.steps.segment import Segment


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Looks up the weights and hyperparameters of one layer."""

    weights: Weights
    hyper: Hyperparameters
    layer: int
    prefix: str = ""

    def has(self, name: str) -> bool:
        return self.weights.has(self.prefix + name)

    def vector(self, name: str, length: int) -> Tensor:
        return self.weights.vector(self.prefix + name, self.layer, length)

    def matrix(self, name: str, *shape: int, packable: bool = True) -> Matrix:
        return self.weights.matrix(self.prefix + name, self.layer, *shape, packable=packable)

    def count(self, key: str, default: int | None = None) -> int:
        return self.hyper.count(key, default, self.layer)


class Norm:
    def __init__(self, scope: Scope, name: str, length: int | None = None) -> None:
        self._weight = scope.vector(f"{name}.weight", length or scope.hyper.width)
        self._epsilon = scope.hyper.epsilon

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return g.rms_norm(x, self._epsilon, self._weight)


class Linear:
    def __init__(
        self, scope: Scope, name: str, inputs: int, outputs: int, *, may_have_bias: bool = False
    ) -> None:
        self._weight = scope.matrix(f"{name}.weight", inputs, outputs)
        biased = may_have_bias and scope.has(f"{name}.bias")
        self._bias = scope.vector(f"{name}.bias", outputs) if biased else None
        self._adapter: tuple[Matrix, Matrix] | None = None
        if found := scope.weights.file.tensors.get(f"{scope.prefix}{name}.weight.lora_a"):
            rank = found.shape[1]
            down = scope.matrix(f"{name}.weight.lora_a", inputs, rank)
            self._adapter = down, scope.matrix(f"{name}.weight.lora_b", rank, outputs)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        product = self._weight(g, x)
        if self._adapter and g.adapter_gate:
            down, up = self._adapter
            product = g.add(product, up(g, g.mul(down(g, x), g.adapter_gate)))
        return g.add(product, self._bias) if self._bias else product


class FeedForward:
    def __init__(
        self,
        scope: Scope,
        activation: Literal["silu", "gelu"] = "silu",
        name: str = "ffn",
        *,
        suffix: str = "",
        inner: int = 0,
    ) -> None:
        width, inner = scope.hyper.width, inner or scope.count("feed_forward_length")
        self._gate = Linear(scope, f"{name}_gate{suffix}", width, inner)
        self._up = Linear(scope, f"{name}_up{suffix}", width, inner)
        self._down = Linear(scope, f"{name}_down{suffix}", inner, width)
        self._activation = activation

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        gated = g.swiglu if self._activation == "silu" else g.geglu
        return self._down(g, gated(self._gate(g, x), self._up(g, x)))


class SelfAttention:
    def __init__(
        self,
        scope: Scope,
        rope: Rope,
        *,
        norm_heads: bool = False,
        fused: bool = False,
        query_scale: Callable[[Segment], Floats] | None = None,
    ) -> None:
        """`fused` has Q, K and V in one matrix. `query_scale` gives a factor for each row."""
        width, heads = scope.hyper.width, scope.count("attention.head_count")
        if scope.has("attn_qkv.weight") and not fused:
            raise UnsupportedByGraph(f"{scope.weights.file.path} has its attn_qkv in one tensor")
        self._layer, self._rope, self._query_scale = scope.layer, rope, query_scale
        size = scope.hyper.head_size(layer=scope.layer, partial_rope=rope.dimensions > 0)
        if rope.dimensions > size or rope.dimensions % 2:
            path = scope.weights.file.path
            raise UnsupportedByGraph(f"{path}: rope.dimension_count does not suit heads of {size}")
        self._size = size
        self.cache = LayerCache(heads=scope.count("attention.head_count_kv", heads), head_size=size)
        self._widths = widths = {"q": size * heads, "k": self.cache.width, "v": self.cache.width}
        self._projections = [
            Linear(scope, f"attn_{name}", width, outputs, may_have_bias=True)
            for name, outputs in ({"qkv": sum(widths.values())} if fused else widths).items()
        ]
        self._output = Linear(scope, "attn_output", size * heads, width)
        self._norms = [Norm(scope, f"attn_{name}_norm", size) for name in "qk" if norm_heads]

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        g = batch.graph
        parts = [each(g, x) for each in self._projections]
        if len(parts) == 1:
            places = zip(
                accumulate([0, *self._widths.values()]), self._widths.values(), strict=False
            )
            parts = [g.contiguous(g.columns(parts[0], *place)) for place in places]
        q, k, v = (g.split_heads(each, self._size) for each in parts)
        if self._norms:
            q, k = self._norms[0](g, q), self._norms[1](g, k)
        q, k = (g.rope(each, batch.positions, self._rope) for each in (q, k))
        if self._query_scale:
            q = g.mul(q, g.reshape(batch.factors(self._query_scale), 1, 1, batch.size))
        return self._output(g, batch.attend(self._layer, q, k, v, self._size**-0.5))
