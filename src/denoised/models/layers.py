"""Layers that families share. Each takes its weights in `__init__`; a call adds to the graph."""

from collections.abc import Callable
from dataclasses import dataclass, replace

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

    def of_block(self, layer: int) -> "Scope":
        """Returns the scope of the tensors whose names start with this layer's number."""
        return replace(self, layer=layer, prefix=f"blk.{layer}.")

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
        lora = scope.weights.file.tensors.get(f"{scope.prefix}{name}.weight.lora_a")
        if lora:
            rank = lora.shape[1]
            down = scope.matrix(f"{name}.weight.lora_a", inputs, rank)
            up = scope.matrix(f"{name}.weight.lora_b", rank, outputs)
            self._adapter = down, up

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        product = self._weight(g, x)
        if self._adapter and g.adapter_gate:
            down, up = self._adapter
            gated = g.mul(down(g, x), g.adapter_gate)
            product = g.add(product, up(g, gated))
        return g.add(product, self._bias) if self._bias else product


class JoinedLinears:
    """Products of the same rows with several matrices, which a GPU computes as one."""

    def __init__(self, scope: Scope, inputs: int, outputs: dict[str, int]) -> None:
        named = {f"{scope.prefix}{name}.weight": count for name, count in outputs.items()}
        self._matrices = scope.weights.joined_matrices(scope.layer, inputs, named)

    def __call__(self, g: Graph, x: Tensor) -> list[Tensor]:
        parts = []
        for matrix, widths in self._matrices:
            parts += g.split_columns(matrix(g, x), widths)
        return parts


class FeedForward:
    """A SwiGLU layer. Its first two matrices stay apart, as CUDA fuses them with the gate."""

    def __init__(self, scope: Scope, *, suffix: str = "", inner: int = 0) -> None:
        width = scope.hyper.width
        inner = inner or scope.count("feed_forward_length")
        self._gate = Linear(scope, f"ffn_gate{suffix}", width, inner)
        self._up = Linear(scope, f"ffn_up{suffix}", width, inner)
        self._down = Linear(scope, f"ffn_down{suffix}", inner, width)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return self._down(g, g.swiglu(self._gate(g, x), self._up(g, x)))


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
        path = scope.weights.file.path
        width = scope.hyper.width
        heads = scope.count("attention.head_count")
        if scope.has("attn_qkv.weight") and not fused:
            raise UnsupportedByGraph(f"{path} has its attn_qkv in one tensor")
        size = scope.hyper.head_size(layer=scope.layer, partial_rope=rope.dimensions > 0)
        if rope.dimensions > size or rope.dimensions % 2:
            raise UnsupportedByGraph(f"{path}: rope.dimension_count does not suit heads of {size}")
        self._layer = scope.layer
        self._rope = rope
        self._query_scale = query_scale
        self._head_size = size
        self._fused = fused
        self.cache = LayerCache(heads=scope.count("attention.head_count_kv", heads), head_size=size)
        self._widths = {"q": size * heads, "k": self.cache.width, "v": self.cache.width}
        matrices = {"qkv": sum(self._widths.values())} if fused else self._widths
        self._projections = [
            Linear(scope, f"attn_{name}", width, outputs, may_have_bias=True)
            for name, outputs in matrices.items()
        ]
        self._output = Linear(scope, "attn_output", size * heads, width)
        self._q_norm = Norm(scope, "attn_q_norm", size) if norm_heads else None
        self._k_norm = Norm(scope, "attn_k_norm", size) if norm_heads else None

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        g = batch.graph
        q, k, v = (g.split_heads(part, self._head_size) for part in self._project(g, x))
        if self._q_norm and self._k_norm:
            q = self._q_norm(g, q)
            k = self._k_norm(g, k)
        q = g.rope(q, batch.positions, self._rope)
        k = g.rope(k, batch.positions, self._rope)
        if self._query_scale:
            q = g.mul(q, g.reshape(batch.factors(self._query_scale), 1, 1, batch.size))
        attended = batch.attend(self._layer, q, k, v, scale=self._head_size**-0.5)
        return self._output(g, attended)

    def _project(self, g: Graph, x: Tensor) -> list[Tensor]:
        """Returns the queries, the keys and the values."""
        products = [projection(g, x) for projection in self._projections]
        if not self._fused:
            return products
        (qkv,) = products
        return [g.contiguous(part) for part in g.split_columns(qkv, list(self._widths.values()))]
