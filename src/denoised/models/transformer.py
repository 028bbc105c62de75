"""The pre-norm stack that the masked and the block families share."""

from collections.abc import Callable

from denoised.errors import UnsupportedByGraph
from denoised.models.hyperparameters import Hyperparameters
from denoised.models.layers import Norm, Scope, SelfAttention
from denoised.runtime.batch import Batch
from denoised.runtime.ggml import Tensor
from denoised.runtime.graph import Graph
from denoised.runtime.kv_cache import CacheLayout
from denoised.runtime.placement import OUTPUT
from denoised.runtime.weights import Weights


class Layer:
    def __init__(
        self,
        scope: Scope,
        attention: SelfAttention,
        feed_forward: Callable[[Graph, Tensor], Tensor],
        *,
        mixes_rows: bool = False,
    ) -> None:
        """`mixes_rows` says that the feed-forward's result for a row depends on its neighbours."""
        self._mixes_rows = mixes_rows
        self.attention = attention
        self._feed_forward = feed_forward
        self._attention_norm = Norm(scope, "attn_norm")
        self._feed_forward_norm = Norm(scope, "ffn_norm")

    def __call__(self, batch: Batch, x: Tensor, *, last: bool) -> Tensor:
        g = batch.graph
        attended = self.attention(batch, self._attention_norm(g, x))
        x = g.add(attended, x)
        if last and not self._mixes_rows:
            x = batch.narrow(x)
        fed_forward = self._feed_forward(g, self._feed_forward_norm(g, x))
        return g.add(fed_forward, x)


class Transformer:
    conditioning_table: Tensor | None = None

    def __init__(
        self, weights: Weights, step_rows: int, make_layer: Callable[[Scope], Layer]
    ) -> None:
        hyper = Hyperparameters(weights.file)
        self.width = hyper.width
        self.vocabulary_size = hyper.vocabulary_size
        self._embeddings = weights.table("token_embd.weight", self.width, self.vocabulary_size)
        head = Scope(weights=weights, hyper=hyper, layer=OUTPUT)
        self._layers = [make_layer(head.of_block(layer)) for layer in range(hyper.layers)]
        caches = [layer.attention.cache for layer in self._layers]
        has_adapter = any(name.endswith(".lora_a") for name in weights.file.tensors)
        self.layout = CacheLayout(layers=caches, step_rows=step_rows, has_adapter=has_adapter)
        self._norm = Norm(head, "output_norm")
        output_name = "output.weight" if head.has("output.weight") else "token_embd.weight"
        self._output = head.matrix(output_name, self.width, self.vocabulary_size)
        unknown = hyper.unknown_keys()
        if unknown:
            path = weights.file.path
            raise UnsupportedByGraph(f"{path} has the key {unknown[0]}, which we do not know")

    def hidden(self, batch: Batch) -> Tensor:
        x = batch.resumed or batch.embeddings(self._embeddings)
        for layer in self._layers[batch.layers.start : batch.layers.stop]:
            x = layer(batch, x, last=layer is self._layers[-1])
        return x

    def logits(self, graph: Graph, hidden: Tensor) -> Tensor:
        return self._output(graph, self._norm(graph, hidden))
