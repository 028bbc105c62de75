"""The lines of a log, however it was saved."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from denoised.errors import StartupError

STANDARD_INPUT = "-"
TORN = '{"event"'  # stands for the lost end of a damaged archive
_LONGEST_LINE = 1 << 20
_SNIFFED = 4


def lines_of(name: str) -> Iterator[str]:
    """A line that is too long for a record comes in pieces."""
    try:
        with ExitStack() as stack:
            stream: Any = sys.stdin.buffer
            if name != STANDARD_INPUT:
                stream = stack.enter_context(Path(name).open("rb"))
            if stream.peek(_SNIFFED).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=stream)
            # A log that was truncated under its writer starts with zeros, and is not UTF-32.
            start = stream.peek(_SNIFFED)[:_SNIFFED].replace(b"\0\0", b"")
            text = io.TextIOWrapper(stream, json.detect_encoding(start), "replace")
            stack.callback(text.detach)
            yield from iter(partial(text.readline, _LONGEST_LINE), "")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        yield TORN
    except OSError as error:
        raise StartupError(f"cannot read {name}: {error.strerror}") from None
