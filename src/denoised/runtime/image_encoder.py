"""Turns pictures into embeddings with libmtmd, in slices of time between other requests' steps."""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from denoised.errors import GenerationFailed, StartupError
from denoised.host.footprint import ImageMemory
from denoised.runtime.devices import Device
from denoised.runtime.ggml import Tensor, ggml, library_folder, llama, load_library
from denoised.runtime.ggml_log import log_callback, take_error
from denoised.runtime.projector import Projector
from denoised.runtime.vocabulary import Vocabulary
from denoised.steps.arrays import Floats
from denoised.steps.picture import Picture

_PAUSES_AFTER = (b"MUL_MAT", b"FLASH_ATTN_EXT")  # a pause after any other would prevent fusions


@cache
def load_mtmd() -> Any:
    load_library()
    os.environ.setdefault("MTMD_CPP_LIB", str(library_folder()))
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError) as error:
        raise StartupError(
            f"images need libmtmd, which cannot be loaded ({error}); "
            "run python -m denoised.install, or give --no-mmproj"
        ) from None
    mtmd_cpp.mtmd_log_set(log_callback, ctypes.c_void_p())
    return mtmd_cpp


class Encoding:
    """One span's encoding. libmtmd cannot stop and go on, so it runs in a thread that can wait.

    That thread and the caller's never run at the same time.
    """

    def __init__(self, encode: Callable[[], Floats]) -> None:
        self._encode = encode
        self._may_run = threading.Semaphore(0)
        self._has_paused = threading.Semaphore(0)
        self._pauses_at = 0.0
        self._is_abandoned = False
        self._outcome: Floats | Exception | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def advance(self, seconds: float) -> Floats | None:
        """Works for about this long. Returns the embeddings once they are finished."""
        self._resume(seconds)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def abandon(self) -> None:
        self._is_abandoned = True
        self._resume(0)

    def goes_on(self) -> bool:
        """The thread calls this between operations, and waits here while it is not its turn."""
        if not self._is_abandoned and time.monotonic() >= self._pauses_at:
            self._has_paused.release()
            self._may_run.acquire()
        return not self._is_abandoned

    def _resume(self, seconds: float) -> None:
        if self._outcome is None:
            self._pauses_at = time.monotonic() + seconds
            self._may_run.release()
            self._has_paused.acquire()

    def _run(self) -> None:
        self._may_run.acquire()
        try:
            self._outcome = self._encode()
        except Exception as error:
            self._outcome = error
        self._has_paused.release()


class ImageEncoder:
    def __init__(
        self, projector: Projector, device: Device, memory: ImageMemory, threads: int
    ) -> None:
        self.memory = memory
        self.projector = projector
        self.device = device
        self._threads = threads
        self._context: Any = None
        self._encoding: Encoding | None = None

    def load(self, vocabulary: Vocabulary) -> None:
        mtmd = load_mtmd()
        self._vocabulary = vocabulary  # libmtmd keeps a pointer to it
        self._callback = llama.ggml_backend_sched_eval_callback(self._around_operation)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = self.device.is_gpu
        params.device = self.device.handle if self.device.is_gpu else None
        params.n_threads = self._threads
        params.print_timings = False
        params.cb_eval = self._callback
        if self.projector.takes_any_size:  # we have resized it, and libmtmd must not do so again
            params.image_min_tokens = 1
            params.image_max_tokens = self.projector.budget
        file = self.projector.file
        with file.parts[0].reading() as name:
            self._context = mtmd.mtmd_init_from_file(os.fsencode(name), vocabulary.model, params)
        if not self._context:
            raise StartupError(f"cannot load {file.path} ({take_error()}); convert it again")

    def begin(self, picture: Picture, part: int, rows: int) -> Encoding:
        """Starts on one of a picture's spans. The last encoding must have ended."""
        self._encoding = Encoding(lambda: self._encode(picture, part, rows))
        return self._encoding

    def free(self) -> None:
        if self._context:
            load_mtmd().mtmd_free(self._context)
            self._context = None

    def _around_operation(self, node: Tensor, is_before: bool, _: object) -> bool:
        if is_before:
            return ggml.op_desc(node) in _PAUSES_AFTER
        return not self._encoding or self._encoding.goes_on()

    def _encode(self, picture: Picture, part: int, rows: int) -> Floats:
        mtmd = load_mtmd()
        with ExitStack() as cleanup:
            chunks = self._image_chunks(picture, cleanup)
            if part >= len(chunks) or mtmd.mtmd_input_chunk_get_n_tokens(chunks[part]) != rows:
                raise GenerationFailed("libmtmd cuts an image otherwise than the prompt has it")
            if mtmd.mtmd_encode_chunk(self._context, chunks[part]):
                raise GenerationFailed(f"the projector failed on an image ({take_error()})")
        output = mtmd.mtmd_get_output_embd(self._context)
        return np.ctypeslib.as_array(output, (rows, self.projector.width)).copy()

    def _image_chunks(self, picture: Picture, cleanup: ExitStack) -> list[Any]:
        mtmd = load_mtmd()
        pixels = ctypes.cast(ctypes.c_char_p(picture.pixels), ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(picture.width, picture.height, pixels)
        cleanup.callback(mtmd.mtmd_bitmap_free, bitmap)
        chunks = mtmd.mtmd_input_chunks_init()
        cleanup.callback(mtmd.mtmd_input_chunks_free, chunks)
        # libmtmd logs the text that it is given, so it gets none but its own marker.
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), parse_special=True)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        if mtmd.mtmd_tokenize(self._context, chunks, ctypes.byref(text), bitmaps, 1):
            raise GenerationFailed(f"the projector refused an image ({take_error()})")
        count = mtmd.mtmd_input_chunks_size(chunks)
        found = [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count)]
        image = mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE
        return [chunk for chunk in found if mtmd.mtmd_input_chunk_get_type(chunk) == image]
