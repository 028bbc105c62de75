"""Our own graphs on ggml: K/V caches, batches of requests, and sampling on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import numpy as np

from denoised.errors import UnsupportedByGraph
from denoised.host.footprint import HOST, MIB, Bytes, Curve, Footprint, doublings
from denoised.runtime.batch import Batch, BatchShape, Network
from denoised.runtime.ggml import F32, ROWS_WORTH_ABORTING, describe_node, shape
from denoised.runtime.ggml_api import AbortCallback
from denoised.runtime.gguf_file import GgufFile
from denoised.runtime.graph import Graph
from denoised.runtime.groups import Group, Work, grouped, joined
from denoised.runtime.head import Head, split_outputs
from denoised.runtime.kernels import Kernels
from denoised.runtime.kv_cache import KVCache, KVStorage
from denoised.runtime.packed_attention import packed_layout
from denoised.runtime.placement import OUTPUT, Placement
from denoised.runtime.runner import KEPT_ON_GPU, GgmlBackends, GraphRunner
from denoised.runtime.sampler_graph import SamplerShape
from denoised.runtime.soft_embeddings import TransposedTable
from denoised.runtime.store import TensorStore, read_into, write
from denoised.runtime.weights import HostLayout, Weights
from denoised.runtime.workspace import grow_cuda_pool, workspace_size
from denoised.steps.arrays import Ints, padded
from denoised.steps.sampling import Adjustment, SampleSpec, SoftEmbeddings
from denoised.steps.segment import Output, Segment

_WIDEST_BATCH = 16  # in segments of the largest size
_NODES_A_LAYER, _NODES_A_REQUEST = 128, 16
_HEAD_NODES = 512
_SMALL_STEP, _USUAL_STEP = 8, 512
_BOOKKEEPING = 16 * MIB  # of a request, on the host: its graphs' descriptions and its arrays
_KEPT_GRAPH = 3 * MIB  # its description, on the host
_MASK_ROW = 4096  # bytes; a padded batch has masks where the largest step may have none


@dataclass(kw_only=True)
class _ComputeBuffers:
    """All that the steps of every request share."""

    tokens: int
    backends: GgmlBackends
    layers: GraphRunner
    head: Head
    store: TensorStore

    @property
    def runners(self) -> tuple[GraphRunner, ...]:
        return self.layers, self.head.runner

    def workspaces(self) -> Bytes:
        """Returns the workspace that the live graphs need on each GPU."""
        graphs = {gpu: [s.graph for s in self.runners if gpu in s.gpus] for gpu in self.layers.gpus}
        return Bytes({gpu.name: workspace_size(gpu, own) for gpu, own in graphs.items()})

    def reserve(self) -> None:
        """Takes all that the live graphs need. Growing a pool needs room, so that comes first."""
        workspaces = self.workspaces()
        for gpu in self.layers.gpus:
            if gpu.library == "CUDA":
                grow_cuda_pool(gpu, self.backends.handles[gpu], workspaces[gpu.name])
        for runner in self.runners:
            runner.reserve()

    def free(self) -> None:
        for runner in self.runners:
            runner.free()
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
        kernels: Kernels | None,
        layout: HostLayout,
        largest_step: Callable[[int], Segment],
        batch_width: int,
        most_requests: int,
        always_transposed: bool,
    ) -> None:
        """`largest_step` takes a context's length. A batch holds `batch_width` such segments.

        `always_transposed` counts the transposed embedding table with the weights, and keeps it.
        """
        self._largest_step = largest_step
        self._batch_width = min(batch_width, _WIDEST_BATCH)
        self._most_requests, self._always_transposed = most_requests, always_transposed
        self.placement = placement
        self.threads = threads
        self._flash = flash is not False
        self._weights = Weights(file, placement, layout)
        self._network = build_network(self._weights)
        if self._weights.unread:
            raise UnsupportedByGraph(
                f"{file.path} has the tensor {min(self._weights.unread)}, which we do not know"
            )
        self._kernels = None if placement.gpus else kernels
        self._layout = self._network.layout
        if self._kernels and self._flash:
            self._layout = packed_layout(self._layout, self._kernels)
        is_in_use = kernels and (self._kernels or self._weights.packed)
        self.kernels = kernels.name if kernels and is_in_use else "ggml"
        self.is_batch_invariant = self._layout.is_packed and not self._weights.has_ggml_products
        table = self._network.conditioning_table
        self._table = TransposedTable(table, placement.layers[OUTPUT]) if table else None
        self._every_layer = range(len(self._network.layout.layers))
        self.layers = 1 if self._network.layout.step_rows else len(self._every_layer)
        self.abort: Callable[[], bool] = lambda: False
        self._abort_callback = AbortCallback(lambda _: self.abort())
        self._unsaved: KVCache | None = None  # whose rows wait in the head's input
        self._unsampled: list[tuple[Segment, Ints]] = []  # of a batch whose head failed
        self._buffers = self._new_buffers(_SMALL_STEP)
        if flash is None and any("FLASH_ATTN" in each for each in self.declined_operations()):
            self._flash = False

    def footprint(self, longest: int) -> Footprint:
        contexts, buffers = {}, {}
        for tokens in doublings(longest):
            store = KVStorage(self._layout, self.placement, tokens).store
            contexts[tokens] = store.sizes() + Bytes({HOST: _BOOKKEEPING})
            store.free()
            with self._rehearsal(tokens) as trial:
                workspaces, layers = trial.workspaces(), trial.layers.measure()
                # The CPU converts a product's input in a buffer that ggml does not report.
                unreported = Bytes({HOST: layers[HOST] // 8}) + self._for_padding(tokens)
                head = trial.head.runner.measure()
                buffers[tokens] = layers + unreported + workspaces + head + trial.store.sizes()
        weights, table = (
            self._weights.sizes(),
            self._table.store.sizes() if self._table else Bytes(),
        )
        if self._always_transposed:
            weights, table = weights + table, Bytes()
        found = Footprint(
            weights=weights,
            mapped=self._weights.mapped_bytes,
            context=Curve(contexts),
            compute_buffer=Curve(buffers),
            vocabulary_size=self._network.vocabulary_size,
            paused_row=4 * self._network.width if self.layers > 1 else 0,
            transposed_table=table,
        )
        return self.placement.charged(found, self._weights.file)

    def _for_padding(self, tokens: int) -> Bytes:
        if not self.placement.all_on_gpus:
            return Bytes()
        masks = {gpu.name: _MASK_ROW * self._step_rows(tokens) for gpu in self.placement.gpus}
        return Bytes({HOST: KEPT_ON_GPU * _KEPT_GRAPH, **masks})

    def declined_operations(self) -> list[str]:
        gpus = self.placement.gpus
        if not gpus:
            return []
        with self._rehearsal(_USUAL_STEP) as trial:
            nodes = [node for each in trial.runners for node in each.graph.nodes()]
            ours = {node for each in trial.runners for node in each.graph.on_cpu}
            declined = [n for n in set(nodes) - ours if not any(gpu.supports(n) for gpu in gpus)]
            return sorted(set(map(describe_node, declined)))

    def load(self) -> None:
        self._weights.load()

    def reserve(self, tokens: int) -> None:
        if padded(tokens) == self._buffers.tokens:
            return
        self._save_paused()
        self._unsampled = []
        self._buffers.free()
        self._buffers = buffers = self._new_buffers(padded(tokens))
        buffers.store.allocate()
        with self._largest_graphs(buffers):
            buffers.reserve()

    def keep_transposed(self, wanted: bool) -> None:
        if self._table and (wanted or self._always_transposed):
            self._table.fill(self._buffers.head.runner)
        elif self._table and self._table.is_filled:
            self._table.release()

    def warm_up(self, context: KVCache, tokens: int) -> None:
        # A GPU's libraries take memory of their own at the first large step. The CPU's do not,
        # and such a step can take it minutes.
        segment = self._largest_step(tokens if self.placement.gpus else min(tokens, _SMALL_STEP))
        spec = _hardest_spec(
            len(segment.outputs), "all" if self._always_transposed else "likeliest"
        )
        self.run([(context, replace(segment, sampling=spec))])
        context.clear()

    def new_contexts(self, count: int, tokens: int) -> list[KVCache]:
        layout, contexts = self._layout, list[KVCache]()
        while left := count - len(contexts):
            storage = KVStorage(
                layout, self.placement, tokens, min(left, layout.most_slices(tokens))
            )
            storage.store.allocate()
            contexts += storage.contexts()
        return contexts

    def has_room(self, requests: int, rows: int) -> bool:
        return requests <= self._most_requests and rows <= self._step_rows(self._buffers.tokens)

    def run(self, work: Work) -> list[Output]:
        self._save_paused()
        head = self._buffers.head
        # A retry must skip the layers: the head may have replaced the soft embeddings they read.
        for segment, rows in self._unsampled:
            if len(work) == 1 and work[0][1] is segment:
                return head.run(work, rows)
        outputs = self._compute(work, self._every_layer)
        try:
            return head.run(work, outputs)
        except Exception:
            segments = [segment for _, segment in work]
            self._unsampled = list(zip(segments, split_outputs(work, outputs), strict=True))
            raise

    def run_layers(self, context: KVCache, segment: Segment, layers: range) -> Output | None:
        work, head = [(context, segment)], self._buffers.head
        if self._unsaved is context:
            self._unsaved = None
        self._save_paused()
        if layers.start and context.paused is not None:
            write(head.hidden, context.paused)
        context.paused = None
        outputs = self._compute(work, layers)
        if layers.stop == self.layers:
            return head.run(work, outputs)[0]
        self._unsaved, context.paused_rows = context, len(segment.tokens)
        return None

    def _save_paused(self) -> None:
        """Moves a paused pass to the host. One that nothing interrupts never leaves its device."""
        context, self._unsaved = self._unsaved, None
        if context and context.paused_rows:
            context.paused = np.empty((context.paused_rows, self._network.width), np.float32)
            read_into(context.paused, self._buffers.head.hidden)

    def _compute(self, work: Work, layers: range) -> Ints:
        """Returns the rows of the head's input that need logits."""
        buffers, self._unsampled = self._buffers, []
        groups, key = self._grouped(buffers, work, layers)
        batch = buffers.layers.prepare(key, partial(self._build, buffers, key))
        is_long = batch.size >= ROWS_WORTH_ABORTING
        buffers.backends.configure(self.threads, self._abort_callback if is_long else None)
        for cache, segment in work:
            cache.wrote(segment.kv_length)
        buffers.layers.compute(batch.inputs(groups))
        return batch.outputs(groups)

    def free(self) -> None:
        self._buffers.free()
        self._weights.free()
        if self._table:
            self._table.store.free()

    @contextmanager
    def _rehearsal(self, tokens: int) -> Iterator[_ComputeBuffers]:
        """The graphs of the largest step, with nothing allocated."""
        trial = self._new_buffers(tokens)
        try:
            with self._largest_graphs(trial):
                yield trial
        finally:
            trial.free()

    def _new_buffers(self, tokens: int) -> _ComputeBuffers:
        network, devices, store = self._network, self.placement.layers, TensorStore()
        backends = GgmlBackends(self.placement, self.threads, self._kernels)
        hidden = store.new(devices[OUTPUT], F32, (network.width, self._step_rows(tokens)))
        head = Head(
            network=network,
            hidden=hidden,
            runner=GraphRunner(backends, devices[OUTPUT:], _HEAD_NODES),
            table=self._table,
        )
        nodes = (_NODES_A_LAYER + _NODES_A_REQUEST * self._most_requests) * len(devices)
        return _ComputeBuffers(
            tokens=tokens,
            backends=backends,
            layers=GraphRunner(backends, devices, nodes),
            head=head,
            store=store,
        )

    def _grouped(
        self, buffers: _ComputeBuffers, work: Work, layers: range
    ) -> tuple[list[Group], BatchShape]:
        if self._layout.is_packed:
            groups = joined(work, buffers.tokens)
            return groups, BatchShape.of(groups, layers, may_narrow=True)
        # A cut pass is not padded, so that it has the same rows in each part.
        pads = self.placement.all_on_gpus and layers == self._every_layer
        rows, keys = self._step_rows(buffers.tokens), padded(buffers.tokens)
        groups = grouped(work, pads=pads, most_rows=rows, most_keys=keys)
        is_exact = not (pads and any(group.shape.masked for group in groups))
        return groups, BatchShape.of(groups, layers, may_narrow=is_exact)

    def _build(self, buffers: _ComputeBuffers, of: BatchShape, graph: Graph) -> Batch:
        kernels = self._kernels if self._layout.is_packed else None
        batch = Batch(graph, of, kernels, flash=self._flash)
        if of.layers.start:
            batch.resumed = graph.rows(buffers.head.hidden, 0, batch.size)
        hidden = self._network.hidden(batch)
        # A prefill ends once the last layer's K/V is written.
        if of.needs_logits or of.layers.stop < len(self._every_layer):
            graph.run(graph.copy_into(hidden, graph.rows(buffers.head.hidden, 0, shape(hidden)[1])))
        return batch

    @contextmanager
    def _largest_graphs(self, buffers: _ComputeBuffers) -> Iterator[None]:
        segment, head = self._largest_step(buffers.tokens), buffers.head
        copies = self._step_rows(buffers.tokens) // len(segment.tokens)
        storage = KVStorage(self._layout, self.placement, buffers.tokens, copies)
        try:
            work = [(cache, segment) for cache in storage.contexts()]
            _, largest = self._grouped(buffers, work, self._every_layer)
            self._build(buffers, largest, buffers.layers.new_graph())
            rows = slice(0, count := head.chunk)
            shares = [(_hardest_spec(count, soft), rows) for soft in get_args(SoftEmbeddings)]
            head.build(count, SamplerShape.of(shares, count), head.runner.new_graph())
            yield
        finally:
            storage.store.free()

    def _step_rows(self, tokens: int) -> int:
        """Returns the most rows of a step, for all its requests together."""
        own = min(tokens, self._network.layout.step_rows or tokens)
        return own * self._batch_width


def _hardest_spec(rows: int, soft_embeddings: SoftEmbeddings) -> SampleSpec:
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
