"""The memory that every step computes in, and the graphs that run in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import get_args

import numpy as np

from denoised.host.footprint import HOST, MIB, Bytes
from denoised.runtime.batch import Batch, BatchShape
from denoised.runtime.ggml import F32, describe_node, shape
from denoised.runtime.graph import Graph
from denoised.runtime.groups import Group, Work, grouped, joined
from denoised.runtime.head import Head
from denoised.runtime.kernels import Kernels
from denoised.runtime.kv_cache import CacheLayout, KVStorage
from denoised.runtime.network import Network
from denoised.runtime.placement import OUTPUT, Placement
from denoised.runtime.runner import KEPT_ON_GPU, GgmlBackends, GraphRunner
from denoised.runtime.sampler_graph import SamplerShape
from denoised.runtime.soft_embeddings import TransposedTable
from denoised.runtime.store import TensorStore
from denoised.runtime.workspace import grow_cuda_pool, workspace_size
from denoised.steps.arrays import padded
from denoised.steps.sampling import Adjustment, SampleSpec, SoftEmbeddings
from denoised.steps.segment import Segment

_NODES_PER_LAYER = 128
_NODES_PER_REQUEST = 16  # in each layer
_HEAD_NODES = 512
_KEPT_GRAPH_BYTES = 3 * MIB  # its description, on the host
_MASK_ROW_BYTES = 4096  # a padded batch has masks, where the largest step may have none


@dataclass(frozen=True, kw_only=True)
class GraphModel:
    """A network, and the choices that shape its graphs."""

    network: Network
    placement: Placement
    layout: CacheLayout
    kernels: Kernels | None  # None if any layer is on a GPU
    flash: bool
    table: TransposedTable | None
    largest_step: Callable[[int], Segment]  # takes a context's length
    batch_width: int  # how many such segments a step holds
    most_requests: int

    @cached_property
    def every_layer(self) -> range:
        return range(len(self.layout.layers))


class ComputeBuffers:
    """All that the steps of every request share, for contexts of up to `tokens` positions.

    Nothing is allocated before `reserve`, so buffers that are only measured take no memory.
    """

    def __init__(self, model: GraphModel, tokens: int, threads: int) -> None:
        self._model = model
        self.tokens = tokens
        rows_per_request = min(tokens, model.layout.step_rows or tokens)
        self.most_rows = rows_per_request * model.batch_width  # of a step
        self.backends = GgmlBackends(model.placement, threads, model.kernels)
        self.store = TensorStore()
        devices = model.placement.layers
        self.head = Head(
            network=model.network,
            hidden=self.store.new(devices[OUTPUT], F32, (model.network.width, self.most_rows)),
            runner=GraphRunner(self.backends, [devices[OUTPUT]], _HEAD_NODES),
            table=model.table,
        )
        nodes_per_layer = _NODES_PER_LAYER + _NODES_PER_REQUEST * model.most_requests
        self.layers = GraphRunner(self.backends, devices, nodes_per_layer * len(devices))
        self._stand_in = KVStorage(model.layout, model.placement, tokens=1)  # never allocated
        self.runners = (self.layers, self.head.runner)

    def prepare(self, work: Work, layers: range) -> tuple[list[Group], Batch]:
        """Makes the graph live that takes this work through these layers."""
        groups, batch_shape = self.group(work, layers)
        return groups, self.layers.prepare(batch_shape, partial(self.build, batch_shape))

    def group(self, work: Work, layers: range) -> tuple[list[Group], BatchShape]:
        model = self._model
        if model.layout.is_packed:
            groups = joined(work, self.tokens, self._stand_in)
            return groups, BatchShape.of(groups, layers, may_narrow=True)
        # A cut pass is not padded, so that it has the same rows in each part.
        pads = model.placement.all_on_gpus and layers == model.every_layer
        groups = grouped(work, pads=pads, most_rows=self.most_rows, most_keys=padded(self.tokens))
        is_padded = pads and any(group.shape.masked for group in groups)
        return groups, BatchShape.of(groups, layers, may_narrow=not is_padded)

    def build(self, batch_shape: BatchShape, graph: Graph) -> Batch:
        model = self._model
        attention_kernels = model.kernels if model.layout.is_packed else None
        batch = Batch(graph, batch_shape, attention_kernels, flash=model.flash)
        if batch_shape.layers.start:
            batch.resumed = graph.rows(self.head.hidden, 0, batch.size)
        hidden = model.network.hidden(batch)
        will_resume = batch_shape.layers.stop < model.every_layer.stop
        # Without this copy, the graph ends once the last layer's K/V is written, as a prefill may.
        if batch_shape.needs_logits or will_resume:
            rows = shape(hidden)[1]
            graph.run(graph.copy_into(hidden, graph.rows(self.head.hidden, 0, rows)))
        return batch

    def measure(self) -> Bytes:
        """Returns the memory that `reserve` would take. The buffers then cannot compute."""
        with self._largest_graphs() as with_embeddings:
            workspaces = self._workspaces()
            head = self.head.runner.measure()
            layers = self.layers.measure()
            self.build(with_embeddings, self.layers.new_graph())
            layers |= self.layers.measure()  # the larger on each device
        # The CPU converts a product's input in a buffer that ggml does not report.
        unreported = Bytes({HOST: layers[HOST] // 8})
        return layers + unreported + self._padding_bytes() + workspaces + head + self.store.sizes()

    def reserve(self) -> None:
        """Takes all that the largest step needs."""
        self.store.allocate()
        with self._largest_graphs() as with_embeddings:
            # Growing a pool needs spare memory, so it comes before the compute buffers.
            workspaces = self._workspaces()
            for gpu in self.layers.gpus:
                if gpu.library == "CUDA":
                    grow_cuda_pool(gpu, self.backends.handles[gpu], workspaces[gpu.name])
            for runner in self.runners:
                runner.reserve()
            self.build(with_embeddings, self.layers.new_graph())
            self.layers.reserve()
            for runner in self.runners:
                runner.take_pages()

    def declined_operations(self) -> list[str]:
        """Names the operations of the largest step that no GPU in use supports."""
        declined = set()
        with self._largest_graphs():
            for runner in self.runners:
                for node in set(runner.graph.nodes()) - set(runner.graph.on_cpu):
                    if not any(gpu.supports(node) for gpu in self.layers.gpus):
                        declined.add(describe_node(node))
        return sorted(declined)

    def free(self) -> None:
        for runner in self.runners:
            runner.free()
        self.backends.free()
        self.store.free()
        self._stand_in.store.free()

    @contextmanager
    def _largest_graphs(self) -> Iterator[BatchShape]:
        """Makes the graphs of the largest step live, without allocating them.

        Yields the shape of the same step with embeddings. Either step may need the larger buffer.
        """
        model = self._model
        segment = model.largest_step(self.tokens)
        requests = self.most_rows // len(segment.tokens)
        storage = KVStorage(model.layout, model.placement, tokens=self.tokens, slices=requests)
        try:
            work = [(cache, segment) for cache in storage.contexts()]
            _, largest = self.group(work, model.every_layer)
            self.build(largest, self.layers.new_graph())
            rows = self.head.chunk_rows
            shares = [
                (hardest_spec(rows, soft_embeddings), slice(0, rows))
                for soft_embeddings in get_args(SoftEmbeddings)
            ]
            self.head.build(rows, SamplerShape.of(shares, rows), self.head.runner.new_graph())
            yield largest._replace(has_embeddings=True)
        finally:
            storage.store.free()

    def _workspaces(self) -> Bytes:
        """Returns the workspace that the live graphs need on each GPU."""
        sizes = Bytes()
        for gpu in self.layers.gpus:
            graphs = [runner.graph for runner in self.runners if gpu in runner.gpus]
            sizes[gpu.name] = workspace_size(gpu, graphs)
        return sizes

    def _padding_bytes(self) -> Bytes:
        """Returns what padded steps add: the graphs that are kept, and their masks."""
        if not self._model.placement.all_on_gpus:
            return Bytes()
        sizes = Bytes({HOST: KEPT_ON_GPU * _KEPT_GRAPH_BYTES})
        for gpu in self.layers.gpus:
            sizes[gpu.name] = _MASK_ROW_BYTES * self.most_rows
        return sizes


def hardest_spec(rows: int, soft_embeddings: SoftEmbeddings) -> SampleSpec:
    """Returns a spec that uses every part of the sampler's graph."""
    twos = np.full(1, 2, np.float32)
    return SampleSpec(
        temperature=0.5,
        uniforms=np.full(rows, 0.5, np.float32),
        adjustment=Adjustment(tokens=np.zeros(1, np.int32), bias=twos, repetition=twos),
        confidence=True,
        entropy=True,
        candidates=256,
        soft_embeddings=soft_embeddings,
        given=np.zeros(rows, np.int32),
    )
