"""Our own graphs on ggml: K/V caches, batches of requests, and sampling on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import llama_cpp
import numpy as np

from denoised.errors import UnsupportedByGraph
from denoised.footprint import HOST, MIB, Bytes, Curve, Footprint, doublings, padded
from denoised.runtime.batch import Batch, Network, Work, needs_logits, signature
from denoised.runtime.ggml import F32, ROWS_WORTH_ABORTING
from denoised.runtime.gguf_file import GgufFile
from denoised.runtime.graph import Graph, describe_node, shape
from denoised.runtime.head import Head
from denoised.runtime.kv_cache import KVCache
from denoised.runtime.placement import OUTPUT, Placement
from denoised.runtime.sampler_graph import SamplerShape
from denoised.runtime.scheduler import Backends, Scheduler
from denoised.runtime.store import TensorStore, read_into, write
from denoised.runtime.weights import Weights
from denoised.runtime.workspace import grow_cuda_pool, workspace_size
from denoised.steps import Adjustment, Output, SampleSpec, Segment

MOST_REQUESTS = 16  # in one step
_NODES_A_LAYER = 128 + 16 * MOST_REQUESTS
_HEAD_NODES = 512
# The head holds logits for this many rows at once. A GPU is fastest on wide products.
_HEAD_ROWS_ON_CPU, _HEAD_ROWS_ON_GPU = 32, 128
_SMALL_STEP, _USUAL_STEP = 8, 512
_BOOKKEEPING = 16 * MIB  # of a request, on the host: its graphs' descriptions and its arrays


@dataclass
class _ComputeBuffers:
    """All that the steps of every request share."""

    tokens: int
    backends: Backends
    layers: Scheduler
    head: Head
    store: TensorStore

    @property
    def schedulers(self) -> tuple[Scheduler, ...]:
        return self.layers, self.head.products, self.head.samplers

    def workspaces(self) -> Bytes:
        """Returns the workspace that the live graphs need on each GPU."""
        graphs = {
            gpu: [s.graph for s in self.schedulers if gpu in s.gpus] for gpu in self.layers.gpus
        }
        return Bytes({gpu.name: workspace_size(gpu, own) for gpu, own in graphs.items()})

    def reserve(self) -> None:
        """Takes all that the live graphs need. Growing a pool needs room, so that comes first."""
        workspaces = self.workspaces()
        for gpu in self.layers.gpus:
            if gpu.library == "CUDA":
                grow_cuda_pool(gpu, self.backends.handles[gpu], workspaces[gpu.name])
        for scheduler in self.schedulers:
            scheduler.reserve()

    def free(self) -> None:
        for scheduler in self.schedulers:
            scheduler.free()
        self.backends.free()
        self.store.free()


class GraphBackend:
    name = "graph"

    def __init__(
        self,
        file: GgufFile,
        build_network: Callable[[Weights], Network],
        placement: Placement,
        *,
        threads: int,
        flash: bool | None,
        repack: bool,
        largest_step: Callable[[int], Segment],
        batch_width: int,
    ) -> None:
        """`largest_step` takes a context's length. A batch holds `batch_width` such segments."""
        self._largest_step = largest_step
        self._batch_width = batch_width
        self.placement = placement
        self.threads = threads
        self._flash = flash is not False
        self._weights = Weights(file, placement, repack=repack)
        self._network = build_network(self._weights)
        if self._weights.unread:
            raise UnsupportedByGraph(
                f"{file.path} has the tensor {min(self._weights.unread)}, which we do not know"
            )
        self._every_layer = range(len(self._network.layout.layers))
        self.layers = 1 if self._network.layout.step_rows else len(self._every_layer)
        self.abort: Callable[[], bool] = lambda: False
        self._abort_callback = llama_cpp.ggml_abort_callback(lambda _: self.abort())
        self._unsaved: KVCache | None = None  # whose rows wait in the head's input
        self._buffers = self._new_buffers(_SMALL_STEP)
        if flash is None and any("FLASH_ATTN" in each for each in self.declined_operations()):
            self._flash = False

    def footprint(self, longest: int) -> Footprint:
        contexts, buffers = {}, {}
        for tokens in doublings(longest):
            with self._rehearsal(tokens) as (trial, cache):
                contexts[tokens] = cache.store.sizes() + Bytes({HOST: _BOOKKEEPING})
                workspaces, layers = trial.workspaces(), trial.layers.measure()
                # The CPU converts a product's input in a buffer that the scheduler does not report.
                unreported = Bytes({HOST: layers[HOST] // 8})
                head = trial.head.products.measure() + trial.head.samplers.measure()
                buffers[tokens] = layers + unreported + workspaces + head + trial.store.sizes()
        weights = self._weights
        sizes = self._network.vocabulary_size, 4 * self._network.width * (self.layers > 1)
        curves = Curve(contexts), Curve(buffers)
        found = Footprint(weights.sizes(), weights.mapped_bytes, *curves, *sizes)
        return self.placement.charged(found, weights.file)

    def declined_operations(self) -> list[str]:
        gpus = self.placement.gpus
        if not gpus:
            return []
        with self._rehearsal(_USUAL_STEP) as (trial, _):
            nodes = [node for each in trial.schedulers for node in each.graph.nodes()]
            declined = [node for node in nodes if not any(gpu.supports(node) for gpu in gpus)]
            return sorted(set(map(describe_node, declined)))

    def load(self) -> None:
        self._weights.load()

    def reserve(self, tokens: int) -> None:
        if padded(tokens) == self._buffers.tokens:
            return
        self._save_paused()
        self._buffers.free()
        self._buffers = buffers = self._new_buffers(padded(tokens))
        cache = KVCache(self._network.layout, self.placement, tokens)
        try:
            buffers.store.allocate()
            self._build_largest(buffers, cache)
            buffers.reserve()
        finally:
            cache.free()

    def warm_up(self, context: KVCache, tokens: int) -> None:
        # A GPU's libraries take memory of their own at the first large step. The CPU's do not,
        # and such a step can take it minutes.
        segment = self._largest_step(tokens if self.placement.gpus else min(tokens, _SMALL_STEP))
        self.run([(context, replace(segment, sampling=_hardest_spec(len(segment.outputs))))])
        context.clear()

    def new_context(self, tokens: int) -> KVCache:
        cache = KVCache(self._network.layout, self.placement, tokens)
        cache.store.allocate()
        return cache

    def has_room(self, requests: int, rows: int) -> bool:
        return requests <= MOST_REQUESTS and rows <= self._step_rows(self._buffers.tokens)

    def run(self, work: Work) -> list[Output]:
        self._save_paused()
        return self._buffers.head.run(work, self._compute(work, self._every_layer).outputs(work))

    def run_layers(self, context: KVCache, segment: Segment, layers: range) -> Output | None:
        work, head = [(context, segment)], self._buffers.head
        if self._unsaved is context:
            self._unsaved = None
        self._save_paused()
        if layers.start and context.paused is not None:
            write(head.hidden, context.paused)
        context.paused = None
        batch = self._compute(work, layers)
        if layers.stop == self.layers:
            return head.run(work, batch.outputs(work))[0]
        self._unsaved, context.paused_rows = context, len(segment.tokens)
        return None

    def _save_paused(self) -> None:
        """Moves a paused pass to the host. One that nothing interrupts never leaves its device."""
        context, self._unsaved = self._unsaved, None
        if context and context.paused_rows:
            context.paused = np.empty((context.paused_rows, self._network.width), np.float32)
            read_into(context.paused, self._buffers.head.hidden)

    def _compute(self, work: Work, layers: range) -> Batch:
        buffers, key = self._buffers, (signature(work), layers)
        batch = buffers.layers.prepare(key, partial(self._build, buffers, work, layers=layers))
        batch.feed(work)
        is_long = batch.size >= ROWS_WORTH_ABORTING
        buffers.backends.configure(self.threads, self._abort_callback if is_long else None)
        buffers.layers.compute()
        return batch

    def free(self) -> None:
        self._buffers.free()
        self._weights.free()

    @contextmanager
    def _rehearsal(self, tokens: int) -> Iterator[tuple[_ComputeBuffers, KVCache]]:
        """The graphs of the largest step, with nothing allocated."""
        cache = KVCache(self._network.layout, self.placement, tokens)
        trial = self._new_buffers(tokens)
        try:
            self._build_largest(trial, cache)
            yield trial, cache
        finally:
            trial.free()
            cache.free()

    def _new_buffers(self, tokens: int) -> _ComputeBuffers:
        network, device, store = self._network, self.placement.layers[OUTPUT], TensorStore()
        backends = Backends(gpus := self.placement.gpus, self.threads)
        for_head = partial(Scheduler, backends, [device] if device.is_gpu else [], _HEAD_NODES)
        chunk = _HEAD_ROWS_ON_GPU if device.is_gpu else _HEAD_ROWS_ON_CPU
        head = Head(
            network,
            hidden=store.new(device, F32, (network.width, self._step_rows(tokens))),
            logits=store.new(device, F32, (network.vocabulary_size, chunk)),
            products=for_head(),
            samplers=for_head(),
        )
        nodes = _NODES_A_LAYER * len(self.placement.layers)
        return _ComputeBuffers(tokens, backends, Scheduler(backends, gpus, nodes), head, store)

    def _build(
        self, buffers: _ComputeBuffers, work: Work, graph: Graph, layers: range | None = None
    ) -> Batch:
        batch = Batch(graph, work, layers or self._every_layer, flash=self._flash)
        if batch.layers.start:
            batch.resumed = graph.rows(buffers.head.hidden, 0, batch.size)
        hidden = self._network.hidden(batch)
        # A prefill ends once the last layer's K/V is written.
        if needs_logits(work) or batch.layers.stop < len(self._every_layer):
            graph.run(graph.copy_into(hidden, graph.rows(buffers.head.hidden, 0, shape(hidden)[1])))
        return batch

    def _build_largest(self, buffers: _ComputeBuffers, cache: KVCache) -> None:
        segment, head = self._largest_step(buffers.tokens), buffers.head
        work = [(cache, segment)] * (self._step_rows(buffers.tokens) // len(segment.tokens))
        self._build(buffers, work, buffers.layers.new_graph())
        head.product(head.chunk, head.products.new_graph())
        count = min(head.chunk, len(segment.outputs))
        hardest = SamplerShape.of([(_hardest_spec(count), slice(0, count))])
        head.sampler(hardest, head.samplers.new_graph())

    def _step_rows(self, tokens: int) -> int:
        """Returns the most rows of a step, for all its requests together."""
        own = min(tokens, self._network.layout.step_rows or tokens)
        return own * min(self._batch_width, MOST_REQUESTS)


def _hardest_spec(rows: int) -> SampleSpec:
    twos = np.full(1, 2, np.float32)
    return SampleSpec(
        temperature=0.5,
        uniforms=np.full(rows, 0.5, np.float32),
        adjustment=Adjustment(np.zeros(1, np.int32), twos, twos),
        confidence=True,
        entropy=True,
        candidates=256,
        keep_soft_embeddings=True,
    )
