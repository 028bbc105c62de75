"""Receives the log of ggml and llama.cpp, which is their only way to explain a failure."""

import ctypes
import os
import re
from collections import deque

import structlog

log = structlog.get_logger()

_DEBUG_LEVEL = 1
_ERROR_LEVEL = 4
_BUILD_FOLDERS = re.compile(r"\S*/(?=[\w.-]+:\d)")  # in front of a source file's name

_errors: deque[str] = deque(maxlen=8)


def take_error() -> str:
    """Returns the first error that was logged since the last call."""
    first = _errors[0] if _errors else "no reason given"
    _errors.clear()
    return first


def _on_log(level: int, text: bytes, _: object) -> None:
    line = " ".join(text.decode(errors="replace").split())
    if level == _ERROR_LEVEL:
        _errors.append(line)
    is_progress_dot = len(line) <= 1
    if level > _DEBUG_LEVEL and not is_progress_dot:
        log.debug(line)


def _on_abort(place_and_reason: bytes) -> None:
    """Prints the logged errors too, as ggml aborts with little more than "CUDA error"."""
    reason = "; ".join([*_errors, place_and_reason.decode(errors="replace")])
    reason = _BUILD_FOLDERS.sub("", reason)
    os.write(2, f"{reason}\n".encode())


log_callback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_on_log)
abort_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_on_abort)
