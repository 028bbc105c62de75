"""Has llama.cpp load the very files that we hold open."""

import ctypes
import os
from contextlib import ExitStack

import llama_cpp

from denoised.errors import StartupError
from denoised.runtime.ggml import take_error
from denoised.runtime.held_file import HeldFile


def load_model(
    parts: list[HeldFile], params: llama_cpp.llama_model_params, failure: str, advice: str
) -> llama_cpp.llama_model_p:
    with ExitStack() as stack:
        names = [os.fsencode(stack.enter_context(part.reading())) for part in parts]
        array = (ctypes.c_char_p * len(names))(*names)
        model = llama_cpp.llama_model_load_from_splits(array, len(names), params)
        if not model:
            raise StartupError(f"{failure} {parts[0].path} ({take_error()}); {advice}")
        return llama_cpp.llama_model_p(model)
