"""Layers that families share. Each takes its weights in `__init__`; a call adds to the graph."""

from dataclasses import dataclass
from typing import Literal

from denoised.errors import UnsupportedByGraph
from denoised.models.hyperparameters import Hyperparameters
from denoised.runtime.batch import Batch
from denoised.runtime.ggml import Tensor
from denoised.runtime.graph import Graph, Matrix, Rope
from denoised.runtime.weights import Weights


@dataclass(frozen=True)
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
        return g.mul(g.rms_norm(x, self._epsilon), self._weight)


class Linear:
    def __init__(
        self, scope: Scope, name: str, inputs: int, outputs: int, *, may_have_bias: bool = False
    ) -> None:
        self._weight = scope.matrix(f"{name}.weight", inputs, outputs)
        biased = may_have_bias and scope.has(f"{name}.bias")
        self._bias = scope.vector(f"{name}.bias", outputs) if biased else None

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        product = self._weight(g, x)
        return g.add(product, self._bias) if self._bias else product


class FeedForward:
    def __init__(
        self, scope: Scope, activation: Literal["silu", "gelu"] = "silu", name: str = "ffn"
    ) -> None:
        width, inner = scope.hyper.width, scope.count("feed_forward_length")
        self._gate = Linear(scope, f"{name}_gate", width, inner)
        self._up = Linear(scope, f"{name}_up", width, inner)
        self._down = Linear(scope, f"{name}_down", inner, width)
        self._activation = activation

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        gated = g.swiglu if self._activation == "silu" else g.geglu
        return self._down(g, gated(self._gate(g, x), self._up(g, x)))


class SelfAttention:
    def __init__(self, scope: Scope, rope: Rope, *, norm_heads: bool = False) -> None:
        width, heads = scope.hyper.width, scope.count("attention.head_count")
        if scope.has("attn_qkv.weight"):
            raise UnsupportedByGraph(f"{scope.weights.file.path} has its attn_qkv in one tensor")
        self._layer = scope.layer
        self._rope = rope
        self._size = size = scope.hyper.head_size(layer=scope.layer)
        self.kv_width = size * scope.count("attention.head_count_kv", heads)
        self._q = Linear(scope, "attn_q", width, size * heads, may_have_bias=True)
        self._k = Linear(scope, "attn_k", width, self.kv_width, may_have_bias=True)
        self._v = Linear(scope, "attn_v", width, self.kv_width, may_have_bias=True)
        self._output = Linear(scope, "attn_output", size * heads, width)
        self._norms = [Norm(scope, f"attn_{name}_norm", size) for name in "qk" if norm_heads]

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        g = batch.graph
        q, k, v = (g.split_heads(each(g, x), self._size) for each in (self._q, self._k, self._v))
        if self._norms:
            q, k = self._norms[0](g, q), self._norms[1](g, k)
        q, k = (g.rope(each, batch.positions, self._rope) for each in (q, k))
        return self._output(g, batch.attend(self._layer, q, k, v, self._size**-0.5))
