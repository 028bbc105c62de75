"""The lines of a log, however it was saved."""

import codecs
import gzip
import io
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
            text = io.TextIOWrapper(stream, _encoding(stream.peek(_SNIFFED)), "replace")
            stack.callback(text.detach)
            yield from iter(partial(text.readline, _LONGEST_LINE), "")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        yield TORN
    except OSError as error:
        raise StartupError(f"cannot read {name}: {error.strerror}") from None


def _encoding(start: bytes) -> str:
    if start.startswith(codecs.BOM_UTF16_LE) or start[1:2] == b"\0" != start[:1]:
        return "utf-16-le"
    if start.startswith(codecs.BOM_UTF16_BE) or start[:1] == b"\0" != start[1:2]:
        return "utf-16-be"
    return "utf-8"
