"""Reads a file that a user wrote, in any UTF encoding and with any line ends."""

import json
from pathlib import Path

from denoised.errors import StartupError


def read_text(path: Path, named_by: str) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {named_by} {path}: {error.strerror}") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise StartupError(f"cannot read {named_by} {path}: save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
