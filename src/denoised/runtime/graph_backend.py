"""Our own graphs on ggml: K/V caches, batches of requests, and sampling on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from denoised.errors import UnsupportedByGraph
from denoised.host.footprint import HOST, MIB, Bytes, Curve, Footprint, ImageMemory, doublings
from denoised.runtime.compute_buffers import ComputeBuffers, GraphModel, hardest_spec
from denoised.runtime.ggml import ROWS_WORTH_ABORTING
from denoised.runtime.ggml_api import AbortCallback
from denoised.runtime.gguf_file import GgufFile
from denoised.runtime.groups import Work
from denoised.runtime.head import split_outputs
from denoised.runtime.image_encoder import ImageEncoder
from denoised.runtime.kernels import Kernels
from denoised.runtime.kv_cache import KVCache, KVStorage
from denoised.runtime.network import Network
from denoised.runtime.packed_attention import packed_layout
from denoised.runtime.placement import OUTPUT, Placement
from denoised.runtime.soft_embeddings import TransposedTable
from denoised.runtime.store import read_into, write
from denoised.runtime.weights import HostLayout, Weights
from denoised.steps.arrays import Ints, padded
from denoised.steps.sampling import SoftEmbeddings
from denoised.steps.segment import Output, Segment

_WIDEST_BATCH = 16  # in segments of the largest size
_SMALL_STEP_TOKENS = 8
_USUAL_STEP_TOKENS = 512
_BOOKKEEPING_BYTES = 16 * MIB  # of a request, on the host: its graphs' descriptions and its arrays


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
        image_encoder: ImageEncoder | None,
    ) -> None:
        """`largest_step` takes a context's length. A batch holds `batch_width` such segments.

        `always_transposed` counts the transposed embedding table with the weights, and keeps it.
        """
        self.placement = placement
        self.threads = threads
        self.image_encoder = image_encoder
        self._always_transposed = always_transposed
        self._weights = Weights(file, placement, layout)
        network = build_network(self._weights)
        if self._weights.unread:
            raise UnsupportedByGraph(
                f"{file.path} has the tensor {min(self._weights.unread)}, which we do not know"
            )

        graph_kernels = None if placement.gpus else kernels
        cache_layout = network.layout
        if graph_kernels and flash is not False:
            cache_layout = packed_layout(cache_layout, graph_kernels)
        table = None
        if network.conditioning_table:
            table = TransposedTable(network.conditioning_table, placement.layers[OUTPUT])
        self._model = GraphModel(
            network=network,
            placement=placement,
            layout=cache_layout,
            kernels=graph_kernels,
            flash=flash is not False,
            table=table,
            largest_step=largest_step,
            batch_width=min(batch_width, _WIDEST_BATCH),
            most_requests=most_requests,
        )
        if flash is None and any("FLASH_ATTN" in name for name in self.declined_operations()):
            self._model = replace(self._model, flash=False)
        self._buffers = ComputeBuffers(self._model, _SMALL_STEP_TOKENS, threads)

        self.kernels = "ggml"
        if kernels and (graph_kernels or self._weights.packed):
            self.kernels = kernels.name
        self.is_batch_invariant = cache_layout.is_packed and not self._weights.has_ggml_products
        # Only a pass over the whole sequence is ever cut between layers.
        self.layers = 1 if cache_layout.step_rows else len(cache_layout.layers)
        self.abort: Callable[[], bool] = lambda: False
        self._abort_callback = AbortCallback(lambda _: self.abort())
        self._paused_on_device: KVCache | None = None  # whose rows wait in the head's input
        self._unsampled: list[tuple[Segment, Ints]] = []  # of a batch whose head failed

    def footprint(self, longest: int) -> Footprint:
        model = self._model
        contexts = {}
        compute_buffers = {}
        for tokens in doublings(longest):
            store = KVStorage(model.layout, self.placement, tokens=tokens).store
            contexts[tokens] = store.sizes() + Bytes({HOST: _BOOKKEEPING_BYTES})
            store.free()
            with self._unallocated_buffers(tokens) as buffers:
                compute_buffers[tokens] = buffers.measure()
        weights = self._weights.sizes()
        table = model.table.store.sizes() if model.table else Bytes()
        if self._always_transposed:
            weights += table
            table = Bytes()
        footprint = Footprint(
            weights=weights,
            mapped=self._weights.mapped_bytes,
            context=Curve(contexts),
            compute_buffer=Curve(compute_buffers),
            vocabulary_size=model.network.vocabulary_size,
            paused_row=4 * model.network.width if self.layers > 1 else 0,
            transposed_table=table,
            images=self.image_encoder.memory if self.image_encoder else ImageMemory(),
        )
        return self.placement.charged(footprint, self._weights.file)

    def declined_operations(self) -> list[str]:
        if not self.placement.gpus:
            return []
        with self._unallocated_buffers(_USUAL_STEP_TOKENS) as buffers:
            return buffers.declined_operations()

    def load(self) -> None:
        self._weights.load()

    def reserve(self, tokens: int) -> None:
        if padded(tokens) == self._buffers.tokens:
            return
        self._save_paused()
        self._unsampled = []
        self._buffers.free()
        self._buffers = ComputeBuffers(self._model, padded(tokens), self.threads)
        self._buffers.reserve()

    def keep_transposed(self, wanted: bool) -> None:
        table = self._model.table
        if not table:
            return
        if wanted or self._always_transposed:
            table.fill(self._buffers.head.runner)
        elif table.is_filled:
            table.release()

    def warm_up(self, context: KVCache, tokens: int) -> None:
        # A GPU's libraries take memory of their own at the first large step. The CPU's do not,
        # and such a step can take it minutes.
        if not self.placement.gpus:
            tokens = min(tokens, _SMALL_STEP_TOKENS)
        segment = self._model.largest_step(tokens)
        soft_embeddings: SoftEmbeddings = "all" if self._always_transposed else "likeliest"
        spec = hardest_spec(len(segment.outputs), soft_embeddings)
        self.run([(context, replace(segment, sampling=spec))])
        context.clear()

    def new_contexts(self, count: int, tokens: int) -> list[KVCache]:
        layout = self._model.layout
        contexts: list[KVCache] = []
        while len(contexts) < count:
            slices = min(count - len(contexts), layout.most_slices(tokens))
            storage = KVStorage(layout, self.placement, tokens=tokens, slices=slices)
            storage.store.allocate()
            contexts += storage.contexts()
        return contexts

    def has_room(self, requests: int, rows: int) -> bool:
        return requests <= self._model.most_requests and rows <= self._buffers.most_rows

    def run(self, work: Work) -> list[Output]:
        self._save_paused()
        head = self._buffers.head
        segments = [segment for _, segment in work]
        # A retry must skip the layers: the head may have replaced the soft embeddings they read.
        for failed, rows in self._unsampled:
            if len(segments) == 1 and segments[0] is failed:
                return head.run(work, rows)
        with self._computing(work, self._model.every_layer) as outputs:
            try:
                return head.run(work, outputs)
            except Exception:
                self._unsampled = list(zip(segments, split_outputs(work, outputs), strict=True))
                raise

    def run_layers(self, context: KVCache, segment: Segment, layers: range) -> Output | None:
        head = self._buffers.head
        if self._paused_on_device is context:
            self._paused_on_device = None
        self._save_paused()
        if layers.start and context.paused is not None:
            write(head.hidden, context.paused)
        context.paused = None
        work = [(context, segment)]
        with self._computing(work, layers) as outputs:
            if layers.stop == self.layers:
                return head.run(work, outputs)[0]
        self._paused_on_device = context
        context.paused_rows = len(segment.tokens)
        return None

    def free(self) -> None:
        self._buffers.free()
        self._weights.free()
        if self.image_encoder:
            self.image_encoder.free()
        if self._model.table:
            self._model.table.store.free()

    def _save_paused(self) -> None:
        """Copies a paused pass to the host. One that nothing interrupts never leaves its device."""
        context = self._paused_on_device
        self._paused_on_device = None
        if context and context.paused_rows:
            context.paused = np.empty((context.paused_rows, self._model.network.width), np.float32)
            read_into(context.paused, self._buffers.head.hidden)

    @contextmanager
    def _computing(self, work: Work, layers: range) -> Iterator[Ints]:
        """Starts these layers, and yields the rows of the head's input that need logits.

        A GPU computes its graphs in order, so the head's can be prepared and queued meanwhile.
        """
        self._unsampled = []
        buffers = self._buffers
        groups, batch = buffers.prepare(work, layers)
        is_long = batch.size >= ROWS_WORTH_ABORTING
        buffers.backends.configure(self.threads, self._abort_callback if is_long else None)
        for cache, segment in work:
            cache.wrote(segment.kv_length)
        buffers.layers.start(batch.inputs(groups))
        try:
            yield batch.outputs(groups)
        finally:
            buffers.layers.finish()

    @contextmanager
    def _unallocated_buffers(self, tokens: int) -> Iterator[ComputeBuffers]:
        buffers = ComputeBuffers(self._model, tokens, self.threads)
        try:
            yield buffers
        finally:
            buffers.free()
