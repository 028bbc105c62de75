"""llama.cpp's own contexts, for full passes only.

They are the oracle of our graphs, and serve the files that our graphs do not support.
"""

import ctypes
import math
from collections.abc import Callable, Sequence

import numpy as np

from denoised.errors import GenerationFailed, InvalidRequest, OutOfMemory
from denoised.host.footprint import HOST, MIB, Bytes, Curve, Footprint, doublings
from denoised.runtime.devices import cpu
from denoised.runtime.ggml import ROWS_WORTH_ABORTING, llama
from denoised.runtime.ggml_api import AbortCallback
from denoised.runtime.ggml_log import take_error
from denoised.runtime.gguf_file import GgufFile
from denoised.runtime.image_encoder import ImageEncoder
from denoised.runtime.llama_model import load_model
from denoised.runtime.placement import OUTPUT, Placement
from denoised.steps.arrays import Floats, Ints, padded
from denoised.steps.segment import MOST_HOST_OUTPUTS, Attention, Output, Segment, host_output

_NO_CALLBACK = AbortCallback()
_CONTEXT_OVERHEAD = 64 * MIB  # its graph, and our sampling in NumPy


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class LlamaContext:
    def __init__(self, handle: int, tokens: int) -> None:
        self.handle = handle
        self.batch = llama.llama_batch_init(tokens, 0, 1)  # no embeddings, and one sequence

    def clear(self) -> None:
        """A context without a cache carries nothing from one pass to the next."""

    def free(self) -> None:
        llama.llama_batch_free(self.batch)
        llama.llama_free(self.handle)


class LlamaBackend:
    name = "llama"
    image_encoder: ImageEncoder | None = None  # no masked model reads images
    kernels = "ggml"
    is_batch_invariant = False
    layers = 1

    def __init__(
        self,
        file: GgufFile,
        placement: Placement,
        *,
        threads: int,
        flash: bool | None,
        repack: bool,
    ) -> None:
        self.placement = placement
        self._file = file
        self.threads = threads
        self._flash = flash
        self._repack = repack
        self._vocabulary_size = len(file.required("tokenizer.ggml.tokens"))
        self._model: int | None = None
        self.abort: Callable[[], bool] = lambda: False
        self._abort_callback = AbortCallback(lambda _: self.abort())

    def footprint(self, longest: int) -> Footprint:
        weights = Bytes()
        for name, tensor in self._file.tensors.items():
            weights[self.placement.of_tensor(name).name] += tensor.size
        contexts = {tokens: self._context_size(tokens) for tokens in doublings(longest)}
        footprint = Footprint(
            weights=weights,
            mapped=weights[HOST],
            context=Curve(contexts),
            compute_buffer=Curve({longest: Bytes()}),
            vocabulary_size=self._vocabulary_size,
        )
        return self.placement.charged(footprint, self._file)

    def _context_size(self, tokens: int) -> Bytes:
        """Returns a bound from the model's sizes, as llama.cpp does not report its buffers."""
        file = self._file
        width = file.required(f"{file.architecture}.embedding_length")
        heads = np.max(file.required(f"{file.architecture}.attention.head_count"))
        experts = np.max(file.metadata.get(f"{file.architecture}.expert_used_count", 1))
        inner = max(tensor.shape[1] for name, tensor in file.tensors.items() if ".ffn_up" in name)

        # These count the floats that one row takes in a layer.
        feed_forward = experts * (4 * inner + 2 * width)
        attention = 6 * width + 2 * tokens
        if self._flash is False:
            attention += heads * tokens

        layer_bytes = int(4 * tokens * (feed_forward + attention))
        logit_bytes = 4 * min(tokens, MOST_HOST_OUTPUTS) * self._vocabulary_size
        size = Bytes({device.name: layer_bytes for device in self.placement.layers})
        size[self.placement.layers[OUTPUT].name] += logit_bytes
        size[HOST] += logit_bytes + _CONTEXT_OVERHEAD
        return size

    def load(self) -> None:
        cpu()  # has ggml load its plug-ins
        handles = [gpu.handle for gpu in self.placement.gpus]
        devices = (ctypes.c_void_p * (len(handles) + 1))(*handles)
        gpu_layers = self.placement.gpu_layers.values()
        params = llama.llama_model_default_params()
        params.devices = ctypes.addressof(devices)
        params.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*gpu_layers)
        overrides = (_BufferOverride * 2)()  # an empty entry ends the list
        if self.placement.host_expert_layers:
            layers = "|".join(map(str, range(self.placement.host_expert_layers)))
            pattern = rf"blk\.({layers})\.ffn_.*_exps"
            overrides[0] = _BufferOverride(pattern.encode(), cpu().buffer_type)
            params.tensor_buft_overrides = ctypes.addressof(overrides)
        params.n_gpu_layers = sum(gpu_layers)
        params.use_extra_bufts = self._repack
        self._model = load_model(
            self._file.parts, params, failure="llama.cpp cannot load", advice="download it again"
        )

    def declined_operations(self) -> list[str]:
        return []  # llama.cpp does not tell

    def reserve(self, tokens: int) -> None:
        """Does nothing, as each context has a compute buffer of its own."""

    def warm_up(self, context: LlamaContext, tokens: int) -> None:
        segment = Segment(
            tokens=np.zeros(2, np.int32),
            start=0,
            kv_length=2,
            attention=Attention.BIDIRECTIONAL,
            outputs=np.zeros(1, np.int32),
        )
        self.run([(context, segment)])

    def keep_transposed(self, wanted: bool) -> None:
        """Does nothing, as this back end runs no model with self-conditioning."""

    def new_contexts(self, count: int, tokens: int) -> list[LlamaContext]:
        return [self._new_context(tokens) for _ in range(count)]

    def _new_context(self, tokens: int) -> LlamaContext:
        flash_types = {
            None: llama.LLAMA_FLASH_ATTN_TYPE_AUTO,
            True: llama.LLAMA_FLASH_ATTN_TYPE_ENABLED,
            False: llama.LLAMA_FLASH_ATTN_TYPE_DISABLED,
        }
        params = llama.llama_context_default_params()
        # llama.cpp aborts unless one micro-batch holds the whole sequence.
        params.n_ctx = params.n_batch = params.n_ubatch = padded(tokens)
        params.n_outputs_max = min(params.n_batch, MOST_HOST_OUTPUTS)
        params.n_threads = params.n_threads_batch = self.threads
        params.op_offload = self.placement.uploads_host_layers
        params.flash_attn_type = flash_types[self._flash]
        handle = llama.llama_init_from_model(self._model, params) if self._model else None
        if not handle:
            raise OutOfMemory(f"no memory for a context of {tokens} tokens ({take_error()})")
        return LlamaContext(handle, padded(tokens))

    def has_room(self, requests: int, rows: int) -> bool:
        return requests == 1

    def run(self, work: Sequence[tuple[LlamaContext, Segment]]) -> list[Output]:
        return [
            host_output(self._logits(context, segment), segment.sampling)
            for context, segment in work
        ]

    def run_layers(self, context: LlamaContext, segment: Segment, layers: range) -> Output:
        return self.run([(context, segment)])[0]

    def free(self) -> None:
        if self._model:
            llama.llama_model_free(self._model)

    def _logits(self, context: LlamaContext, segment: Segment) -> Floats:
        if segment.embeddings:  # a batch of llama.cpp has either tokens or embeddings
            raise InvalidRequest(
                "the llama back end cannot take embeddings in place of tokens; use --backend graph"
            )
        passes = math.ceil(len(segment.outputs) / MOST_HOST_OUTPUTS)
        if passes == 1:
            return self._pass(context, segment, segment.outputs)
        parts = np.array_split(segment.outputs, passes)
        return np.concatenate([self._pass(context, segment, part).copy() for part in parts])

    def _pass(self, context: LlamaContext, segment: Segment, outputs: Ints) -> Floats:
        """Returns logits in the context's own buffer, which its next pass overwrites."""
        batch = context.batch
        count = len(segment.tokens)
        batch.n_tokens = count
        np.ctypeslib.as_array(batch.token, (count,))[:] = segment.tokens
        np.ctypeslib.as_array(batch.pos, (count,))[:] = segment.positions
        np.ctypeslib.as_array(batch.n_seq_id, (count,))[:] = 1
        np.ctypeslib.as_array(batch.logits, (count,))[:] = np.isin(np.arange(count), outputs)
        for index in range(count):
            batch.seq_id[index][0] = 0
        callback = self._abort_callback if count >= ROWS_WORTH_ABORTING else _NO_CALLBACK
        llama.llama_set_abort_callback(context.handle, callback, ctypes.c_void_p())
        llama.llama_set_n_threads(context.handle, self.threads, self.threads)
        status = llama.llama_decode(context.handle, batch)
        if status:
            raise GenerationFailed(f"llama.cpp failed a step with status {status}")
        logits = llama.llama_get_logits(context.handle)
        return np.ctypeslib.as_array(logits, (len(outputs), self._vocabulary_size))
