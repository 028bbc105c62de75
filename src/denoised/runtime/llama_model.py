"""Has llama.cpp load the very files that we hold open."""

import ctypes
import os
from contextlib import ExitStack

from denoised.errors import StartupError
from denoised.runtime.ggml import llama
from denoised.runtime.ggml_log import take_error
from denoised.runtime.held_file import HeldFile


def load_model(
    parts: list[HeldFile], params: ctypes.Structure, *, failure: str, advice: str
) -> int:
    """Returns a `llama_model`. An error's message opens with `failure`, and ends with `advice`."""
    with ExitStack() as stack:
        names = [stack.enter_context(part.reading()) for part in parts]
        array = (ctypes.c_char_p * len(names))(*map(os.fsencode, names))
        model = llama.llama_model_load_from_splits(array, len(names), params)
        if not model:
            raise StartupError(f"{failure} {parts[0].path} ({take_error()}); {advice}")
        return int(model)
