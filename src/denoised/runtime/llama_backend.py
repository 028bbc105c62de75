"""llama.cpp's own contexts: full passes only. It is the oracle of our graphs, and the way out."""

import ctypes
from collections.abc import Callable, Sequence

import llama_cpp
import numpy as np

from denoised.errors import GenerationFailed, OutOfMemory
from denoised.host.footprint import HOST, MIB, Bytes, Curve, Footprint, doublings
from denoised.runtime.devices import cpu
from denoised.runtime.ggml import ROWS_WORTH_ABORTING, take_error
from denoised.runtime.gguf_file import GgufFile
from denoised.runtime.llama_model import load_model
from denoised.runtime.placement import OUTPUT, Placement
from denoised.steps.arrays import Floats, Ints, padded
from denoised.steps.segment import MOST_HOST_OUTPUTS, Attention, Output, Segment, host_output

_FLASH = {
    None: llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
_NO_CALLBACK = llama_cpp.ggml_abort_callback()
_CONTEXT_OVERHEAD = 64 * MIB  # its graph, and our sampling in NumPy


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class LlamaContext:
    def __init__(self, handle: llama_cpp.llama_context_p, tokens: int) -> None:
        self.handle = handle
        self.batch = llama_cpp.llama_batch_init(tokens, 0, 1)

    def clear(self) -> None:
        """A context without a cache carries nothing from one pass to the next."""

    def free(self) -> None:
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.handle)


class LlamaBackend:
    name = "llama"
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
        self._model: llama_cpp.llama_model_p | None = None
        self.abort: Callable[[], bool] = lambda: False
        self._abort_callback = llama_cpp.ggml_abort_callback(lambda _: self.abort())

    def footprint(self, longest: int) -> Footprint:
        weights = Bytes()
        for name, tensor in self._file.tensors.items():
            weights[self.placement.of_tensor(name).name] += tensor.size
        contexts = {tokens: self._context_size(tokens) for tokens in doublings(longest)}
        found = Footprint(
            weights=weights,
            mapped=weights[HOST],
            context=Curve(contexts),
            compute_buffer=Curve({longest: Bytes()}),
            vocabulary_size=self._vocabulary_size,
        )
        return self.placement.charged(found, self._file)

    def _context_size(self, tokens: int) -> Bytes:
        """A bound from the model's sizes: llama.cpp's C interface does not report its buffers."""
        tensors, architecture = self._file.tensors, self._file.architecture
        width = self._file.required(f"{architecture}.embedding_length")
        heads = np.max(self._file.required(f"{architecture}.attention.head_count"))
        experts = np.max(self._file.metadata.get(f"{architecture}.expert_used_count", 1))
        inner = max(t.shape[1] for name, t in tensors.items() if ".ffn_up" in name)
        scores = tokens * (2 if self._flash is not False else 2 + heads)
        layer = int(4 * tokens * (experts * (4 * inner + 2 * width) + 6 * width + scores))
        logits = 4 * min(tokens, MOST_HOST_OUTPUTS) * self._vocabulary_size
        size = Bytes({device.name: layer for device in self.placement.layers})
        size[self.placement.layers[OUTPUT].name] += logits
        size[HOST] += logits + _CONTEXT_OVERHEAD
        return size

    def load(self) -> None:
        cpu()  # has ggml load its plug-ins
        gpus = self.placement.gpus
        devices = (ctypes.c_void_p * (len(gpus) + 1))(*(gpu.handle for gpu in gpus))
        shares = self.placement.gpu_layers.values()
        params = llama_cpp.llama_model_default_params()
        params.devices = ctypes.addressof(devices)
        params.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(*shares)
        overrides = (_Override * 2)()
        if layers := "|".join(map(str, range(self.placement.host_expert_layers))):
            overrides[0] = _Override(rf"blk\.({layers})\.ffn_.*_exps".encode(), cpu().buffer_type)
            params.tensor_buft_overrides = ctypes.addressof(overrides)
        params.n_gpu_layers = sum(shares)
        params.use_extra_bufts = self._repack
        parts = self._file.parts
        self._model = load_model(parts, params, "llama.cpp cannot load", "download it again")

    def declined_operations(self) -> list[str]:
        return []  # llama.cpp does not tell

    def reserve(self, tokens: int) -> None:
        """Each context has a compute buffer of its own."""

    def warm_up(self, context: LlamaContext, tokens: int) -> None:
        first = np.zeros(1, np.int32)
        self.run(
            [
                (
                    context,
                    Segment(
                        tokens=np.zeros(2, np.int32),
                        start=0,
                        kv_length=2,
                        attention=Attention.BIDIRECTIONAL,
                        outputs=first,
                    ),
                )
            ]
        )

    def keep_transposed(self, wanted: bool) -> None:
        """It runs no model with self-conditioning."""

    def new_contexts(self, count: int, tokens: int) -> list[LlamaContext]:
        return [self._new_context(tokens) for _ in range(count)]

    def _new_context(self, tokens: int) -> LlamaContext:
        params = llama_cpp.llama_context_default_params()
        # llama.cpp aborts unless one micro-batch holds the whole sequence.
        params.n_ctx = params.n_batch = params.n_ubatch = padded(tokens)
        params.n_outputs_max = min(params.n_batch, MOST_HOST_OUTPUTS)
        params.n_threads = params.n_threads_batch = self.threads
        params.op_offload = self.placement.uploads_host_layers
        params.flash_attn_type = _FLASH[self._flash]
        handle = llama_cpp.llama_init_from_model(self._model, params) if self._model else None
        if not handle:
            raise OutOfMemory(f"no memory for a context of {tokens} tokens ({take_error()})")
        return LlamaContext(handle, padded(tokens))

    def has_room(self, requests: int, rows: int) -> bool:
        return requests == 1

    def run(self, work: Sequence[tuple[LlamaContext, Segment]]) -> list[Output]:
        return [host_output(self._logits(context, each), each.sampling) for context, each in work]

    def run_layers(self, context: LlamaContext, segment: Segment, layers: range) -> Output:
        return self.run([(context, segment)])[0]

    def free(self) -> None:
        if self._model:
            llama_cpp.llama_model_free(self._model)

    def _logits(self, context: LlamaContext, segment: Segment) -> Floats:
        parts = np.array_split(segment.outputs, -(-len(segment.outputs) // MOST_HOST_OUTPUTS))
        if len(parts) == 1:
            return self._pass(context, segment, segment.outputs)
        return np.concatenate([self._pass(context, segment, part).copy() for part in parts])

    def _pass(self, context: LlamaContext, segment: Segment, outputs: Ints) -> Floats:
        """The result is the context's own buffer, good until its next pass."""
        batch, count = context.batch, len(segment.tokens)
        batch.n_tokens = count
        np.ctypeslib.as_array(batch.token, (count,))[:] = segment.tokens
        np.ctypeslib.as_array(batch.pos, (count,))[:] = segment.positions
        np.ctypeslib.as_array(batch.n_seq_id, (count,))[:] = 1
        np.ctypeslib.as_array(batch.logits, (count,))[:] = np.isin(np.arange(count), outputs)
        for index in range(count):
            batch.seq_id[index][0] = 0
        callback = self._abort_callback if count >= ROWS_WORTH_ABORTING else _NO_CALLBACK
        llama_cpp.llama_set_abort_callback(context.handle, callback, ctypes.c_void_p())
        llama_cpp.llama_set_n_threads(context.handle, self.threads, self.threads)
        if status := llama_cpp.llama_decode(context.handle, batch):
            raise GenerationFailed(f"llama.cpp failed a step with status {status}")
        logits = llama_cpp.llama_get_logits(context.handle)
        return np.ctypeslib.as_array(logits, (len(outputs), self._vocabulary_size))
