"""What a model family gives to the `graph` back end."""

from collections.abc import Sequence
from typing import Protocol

from denoised.runtime.batch import Batch
from denoised.runtime.ggml import Tensor
from denoised.runtime.graph import Graph
from denoised.runtime.kv_cache import CacheLayout


class Network(Protocol):
    width: int
    vocabulary_size: int
    layout: CacheLayout
    transposed_embeddings: Sequence[Tensor]  # empty without self-conditioning

    def hidden(self, batch: Batch) -> Tensor:
        """All layers, from tokens to the residual stream after the last one."""

    def logits(self, graph: Graph, hidden: Tensor) -> Tensor: ...
