"""What the graph back end needs of a model family's network."""

from typing import Protocol

from denoised.runtime.batch import Batch
from denoised.runtime.ggml import Tensor
from denoised.runtime.graph import Graph
from denoised.runtime.kv_cache import CacheLayout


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
