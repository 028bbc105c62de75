"""Sums up any number of records in bounded memory."""

import heapq
import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any

from denoised.cli.audit.records import Record

Json = dict[str, Any]
_RequestKey = tuple[int | None, str | int]

CLOSING_EVENTS = ("generation_complete", "request_error")
LISTED = 10  # how many of the slowest requests are shown, and of those with no closing record
_MOST_OPEN = 100_000
_MOST_KINDS = 100
_MOST_KEYS = 100_000
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_MEASURES = ("queue_s", "paused_s", "first_text_s", "latency_s", "tokens_per_s")
_NUMBER = re.compile(r"\d+(\.\d+)?")


def written(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Histogram:
    """Counts values, rounded to three significant digits to bound its size."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, value: float) -> None:
        self._counts[f"{value:.3g}"] += 1

    def percentiles(self) -> dict[str, float] | None:
        values = sorted(self._counts, key=float)
        if not values:
            return None
        ranks = list(accumulate(self._counts[value] for value in values))
        found = {}
        for name, percent in _PERCENTILES.items():
            rank = math.ceil(percent * ranks[-1] / 100)
            found[name] = float(values[bisect_left(ranks, rank)])
        return found


@dataclass(kw_only=True)
class _ListedRequest:
    request_id: int | None
    x_request_id: str | None
    endpoint: str
    last_event: str
    timestamp: str

    @classmethod
    def of(cls, record: Record) -> "_ListedRequest":
        return cls(
            request_id=record.request_id,
            x_request_id=record.x_request_id,
            endpoint=record.endpoint,
            last_event=record.event,
            timestamp=written(record.timestamp),
        )


@dataclass(kw_only=True)
class _Growth:
    """How often contexts grew, and how often requests were paused for lack of memory."""

    grown_requests: int = 0
    context_growths: int = 0
    paused_requests: int = 0
    pauses: int = 0
    total_paused_s: float = 0.0

    def add(self, record: Record) -> None:
        if record.context_growths:
            self.grown_requests += 1
            self.context_growths += record.context_growths
        if record.pauses:
            self.paused_requests += 1
            self.pauses += record.pauses
        if record.timing:
            self.total_paused_s += record.timing.paused


@dataclass(kw_only=True)
class _Use:
    """What one key's requests took, those that failed or were cancelled included."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def add(self, record: Record) -> None:
        self.requests += 1
        self.prompt_tokens += record.prompt
        self.cached_tokens += record.cached_tokens
        self.output_tokens += record.output or record.output_tokens


class Tally:
    def __init__(self) -> None:
        self._records = 0
        self._first = datetime.min
        self._last = datetime.min
        self._starts = 0
        self._last_start: datetime | None = None
        self._output_tokens = 0
        self._outcomes: Counter[str] = Counter()
        self._causes: dict[str, Counter[str]] = {"refused": Counter(), "failed": Counter()}
        self._histograms = {name: _Histogram() for name in _MEASURES}
        self._growth = _Growth()
        self._keys: defaultdict[str, _Use] = defaultdict(_Use)
        self._peak_mib = {"requests": 0.0, "host": 0.0, "gpu": 0.0}
        self._slowest: list[tuple[float, int, Record]] = []  # a heap, by seconds and then order
        self._open: dict[_RequestKey, Record] = {}  # the latest record of each open request
        self._forgotten = 0  # open requests that were dropped, and count as never closed

    def add(self, record: Record) -> None:
        moment = record.timestamp
        if not self._records or moment < self._first:
            self._first = moment
        if not self._records or moment > self._last:
            self._last = moment
        self._records += 1
        # Request ids restart with the server, and only our own records have an x-request-id.
        key = (record.request_id, record.x_request_id or self._starts)
        if record.event == "request_begin":
            if key in self._open:
                self._forgotten += 1
            self._remember(key, record)
        elif record.event == "request_memory_admitted":
            self._note_memory("requests", record.reserved_mib)
            self._remember(key, record)
        elif record.event in CLOSING_EVENTS:
            self._close(record, self._open.pop(key, None))
        elif record.event == "server_start":
            self._starts += 1
            self._last_start = max(moment, self._last_start or moment)

    def result(self) -> Json:
        # A request may still be waiting or running, unless the server has started again since.
        never_closed = []
        still_open = []
        for record in self._open.values():
            if self._last_start and record.timestamp < self._last_start:
                never_closed.append(record)
            else:
                still_open.append(record)
        unclosed = Counter(never_closed=len(never_closed) + self._forgotten, open=len(still_open))
        outcomes = self._outcomes + unclosed
        return {
            "records": self._records,
            "from": written(self._first) if self._records else None,
            "to": written(self._last) if self._records else None,
            "server_starts": self._starts,
            "requests": outcomes.total(),
            "outcomes": dict(outcomes.most_common()),
            "refusals": dict(self._causes["refused"].most_common()),
            "failures": dict(self._causes["failed"].most_common()),
            **{name: histogram.percentiles() for name, histogram in self._histograms.items()},
            "output_tokens": self._output_tokens,
            "keys": {name: asdict(use) for name, use in sorted(self._keys.items())},
            **asdict(self._growth),
            "peak_mib": dict(self._peak_mib),
            "slowest": [
                asdict(_ListedRequest.of(record))
                | {"latency_s": seconds, "output_tokens": record.output}
                for seconds, _, record in sorted(self._slowest, reverse=True)
            ],
            "never_closed": _latest(never_closed),
            "open": _latest(still_open),
        }

    def _note_memory(self, kind: str, mib: float) -> None:
        self._peak_mib[kind] = max(self._peak_mib[kind], mib)

    def _remember(self, key: _RequestKey, record: Record) -> None:
        self._open[key] = record
        if len(self._open) > _MOST_OPEN:
            dropped = _MOST_OPEN // 2
            self._open = dict(list(self._open.items())[dropped:])
            self._forgotten += dropped

    def _close(self, record: Record, previous: Record | None) -> None:
        self._note_memory("host", record.host_mib)
        self._note_memory("gpu", record.gpu_mib)
        self._growth.add(record)
        if key := record.api_key:
            has_room = key in self._keys or len(self._keys) < _MOST_KEYS
            self._keys[key if has_room else "other"].add(record)
        if timing := record.timing:
            if record.pauses:
                self._histograms["paused_s"].add(timing.paused)
            was_admitted = timing.generation > 0
            if was_admitted:
                self._histograms["queue_s"].add(timing.queue)
        else:
            was_admitted = previous is not None and previous.event != "request_begin"
        if record.event == "request_error":
            self._add_error(record, was_admitted=was_admitted)
        else:
            self._add_reply(record)

    def _add_error(self, record: Record, *, was_admitted: bool) -> None:
        if record.cause == "cancelled":
            self._outcomes["cancelled"] += 1
            return
        outcome = "failed" if was_admitted else "refused"
        self._outcomes[outcome] += 1
        _count(self._causes[outcome], record.cause or _gist(record.error))

    def _add_reply(self, record: Record) -> None:
        _count(self._outcomes, record.finish_reason or "completed")
        self._output_tokens += record.output
        timing = record.timing
        if not timing:
            return
        self._histograms["latency_s"].add(timing.total)
        if timing.first_text is not None:
            self._histograms["first_text_s"].add(timing.first_text)
        if timing.generation:
            self._histograms["tokens_per_s"].add(record.output / timing.generation)
        entry = (timing.total, self._records, record)
        if len(self._slowest) < LISTED:
            heapq.heappush(self._slowest, entry)
        else:
            heapq.heappushpop(self._slowest, entry)


def _latest(records: list[Record]) -> list[Json]:
    latest = heapq.nlargest(LISTED, records, key=lambda record: record.timestamp)
    return [asdict(_ListedRequest.of(record)) for record in latest]


def _count(counts: Counter[str], kind: str) -> None:
    if kind not in counts and len(counts) >= _MOST_KINDS:
        kind = "other"
    counts[kind] += 1


def _gist(error: str) -> str:
    """Makes a cause from a message by masking its numbers: llama-diffusion-http logs no cause."""
    return _NUMBER.sub("N", error.partition(":")[0])[:80] or "unknown"
