"""Reads audit records from any format of the log, decoding only the keys that a summary needs."""

import gzip
import io
import json
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from denoised.errors import StartupError
from denoised.host import system

STANDARD_INPUT = "-"
_RECORD_START = '{"event"'
_LONGEST_LINE = 1 << 20
_SNIFFED = 4  # bytes that tell gzip and the encodings apart

Quantity = Annotated[float, Meta(ge=0, le=1e15)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]


class _TokenCounts(Struct, frozen=True, gc=False):
    prompt: Count = 0
    prompt_tokens: Count = 0
    output: Count = 0
    output_tokens: Count = 0


class _Timing(Struct, frozen=True, gc=False):
    queue: Quantity = 0
    generation: Quantity = 0
    total: Quantity = 0
    first_text: Quantity | None = None
    paused: Quantity = 0


class _FullTiming(_Timing, frozen=True, gc=False):
    """The timings under the names of llama-diffusion-http's long form, which has no others."""

    queue: Quantity = msgspec.field(default=0, name="queue_wait")
    generation: Quantity = msgspec.field(default=0, name="diffusion_generate")
    total: Quantity = msgspec.field(default=0, name="total_request")


class _Memory(Struct, frozen=True, gc=False):
    active_mib_after_admit: Quantity = 0
    system_consumed_mib: Quantity = 0
    gpu_consumed_mib: Quantity = 0


class _InUse(Struct, frozen=True, gc=False):
    currently_consumed_mib: Quantity = 0
    currently_consumed_mib_now: Quantity = 0


class _Pressure(Struct, frozen=True, gc=False):
    system_physical: _InUse = _InUse()
    gpu_physical: _InUse = _InUse()


class Record(Struct, gc=False):
    event: str
    timestamp: Annotated[datetime, Meta(tz=True)]
    request_id: int | None = None
    x_request_id: str | None = None
    endpoint: str = ""
    finish_reason: str | None = None
    cause: str | None = None
    error: str = ""
    api_key: str | None = None
    prompt_tokens: Count = 0
    cached_tokens: Count = 0
    output_tokens: Count = 0
    context_growths: Count = 0
    pauses: Count = 0
    tokens: _TokenCounts = _TokenCounts()
    timing_s: _Timing | None = None
    timings_seconds: _FullTiming | None = None
    memory: _Memory = _Memory()
    memory_pressure: _Pressure = _Pressure()
    active_request_memory_mib_after_admit: Quantity = 0

    @property
    def timing(self) -> _Timing | None:
        return self.timing_s or self.timings_seconds

    @property
    def prompt(self) -> int:
        return self.prompt_tokens or self.tokens.prompt or self.tokens.prompt_tokens

    @property
    def output(self) -> int:
        return self.tokens.output or self.tokens.output_tokens

    @property
    def reserved_mib(self) -> float:
        return self.memory.active_mib_after_admit or self.active_request_memory_mib_after_admit

    @property
    def host_mib(self) -> float:
        pressure = self.memory_pressure.system_physical
        return self.memory.system_consumed_mib or pressure.currently_consumed_mib

    @property
    def gpu_mib(self) -> float:
        pressure = self.memory_pressure.gpu_physical
        return self.memory.gpu_consumed_mib or pressure.currently_consumed_mib_now


Entry = tuple[Record, str]  # a record, and its JSON


class Reader:
    def __init__(self) -> None:
        self.skipped = Counter(damaged=0, other=0)
        self._decode = msgspec.json.Decoder(Record, strict=False).decode

    def read(self, names: Sequence[str]) -> Iterator[Entry]:
        """Reads the oldest file first, as a request may span two rotated files."""
        files = [self._entries(_lines_of(name)) for name in dict.fromkeys(names)]
        dated = []
        for file in files:
            if first := next(file, None):
                record, _ = first
                dated.append((record.timestamp, chain([first], file)))
        dated.sort(key=itemgetter(0))
        entries = chain.from_iterable(file for _, file in dated)
        return _without_repeats(entries) if len(dated) > 1 else entries

    def _entries(self, lines: Iterable[str]) -> Iterator[Entry]:
        for line in lines:
            try:
                yield self._decode(line), line
            except (msgspec.DecodeError, RecursionError):
                yield from self._within(line)

    def _within(self, line: str) -> Iterator[Entry]:
        """Finds a record after a log prefix, or after a record that a crash cut short."""
        first = line.find("{")
        last = line.rfind(_RECORD_START)
        for start in dict.fromkeys((first, last)):
            try:
                record = self._decode(line[max(start, 0) :])
            except (msgspec.DecodeError, RecursionError):
                continue
            if '{"ev' in line[:start]:  # a record that was cut short
                self.skipped["damaged"] += 1
            yield record, line[start:]
            return
        is_cut_early = bool(line.strip()) and _RECORD_START.startswith(line.strip())
        is_record = last >= 0 or "[audit]" in line or is_cut_early
        self.skipped["damaged" if is_record else "other"] += 1


def _without_repeats(entries: Iterable[Entry]) -> Iterator[Entry]:
    """A server writes each record both to its file and to its stderr."""
    seen: set[int] = set()
    for record, line in entries:
        fingerprint = hash(line.strip())
        if fingerprint not in seen:
            seen.add(fingerprint)
            yield record, line


def _lines_of(name: str) -> Iterator[str]:
    """Yields a log's lines, gzipped or not, in any UTF. An overlong line comes in pieces."""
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
        yield _RECORD_START  # so that the lost end of the file counts as a damaged record
    except OSError as error:
        raise StartupError(f"cannot read {name}: {system.reason(error)}") from None
