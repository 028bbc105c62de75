"""Reads a file that a user wrote, in whichever way their editor saved it."""

import codecs
from pathlib import Path

from denoised.errors import StartupError


def read_text(path: Path, named_by: str) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {named_by} {path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeError:
        raise StartupError(f"cannot read {named_by} {path}: save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
