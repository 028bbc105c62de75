"""What a model family gives to the `graph` back end."""

from typing import Protocol

from denoised.runtime.batch import Batch
from denoised.runtime.ggml import Tensor
from denoised.runtime.graph import Graph
from denoised.runtime.kv_cache import CacheLayout


class Network(Protocol):
    width: int
    vocabulary_size: int
    layout: CacheLayout

    def hidden(self, batch: Batch) -> Tensor:
        """All layers, from tokens to the residual stream after the last one."""

    def logits(self, graph: Graph, hidden: Tensor) -> Tensor: ...
