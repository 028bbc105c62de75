"""Reads a file that a user wrote, in any UTF encoding or Windows-1252, with any line ends."""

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
        from charset_normalizer import from_bytes  # late, as --help needs this module

        # Valid UTF-8 must not get here: the library takes a short "1→2" for Windows-1252.
        western = from_bytes(data, cp_isolation=["cp1252"]).best()
        if not western:
            raise StartupError(f"cannot read {named_by} {path}: save it as UTF-8") from None
        text = str(western)
    return text.replace("\r\n", "\n").replace("\r", "\n")
