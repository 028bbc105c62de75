"""Sums up any number of records in bounded memory."""

import heapq
import math
import re
from bisect import bisect_left
from collections import Counter
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any

from denoised.cli.audit.records import Record

Json = dict[str, Any]

CLOSING_EVENTS = ("generation_complete", "request_error")
LISTED = 10  # how many of the slowest requests are shown, and of those with no closing record
_MOST_OPEN, _MOST_KINDS = 100_000, 100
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
        if not (values := sorted(self._counts, key=float)):
            return None
        below = list(accumulate(self._counts[each] for each in values))
        return {
            name: float(values[bisect_left(below, math.ceil(share * below[-1] / 100))])
            for name, share in {"p50": 50, "p90": 90, "p99": 99, "max": 100}.items()
        }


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


class Tally:
    def __init__(self) -> None:
        self._records = self._starts = self._tokens = self._given_up = 0
        self._first = self._last = datetime.min
        self._last_start: datetime | None = None
        self._outcomes: Counter[str] = Counter()
        self._causes: dict[str, Counter[str]] = {"refused": Counter(), "failed": Counter()}
        self._histograms = {
            name: _Histogram() for name in ("queue_s", "first_text_s", "latency_s", "tokens_per_s")
        }
        self._reserved = self._host = self._gpu = 0.0
        self._slowest: list[tuple[float, int, Record]] = []
        self._open: dict[tuple[int | None, str | int], Record] = {}  # the latest record of each

    def add(self, record: Record) -> None:
        moment, event = record.timestamp, record.event
        if not self._records or moment < self._first:
            self._first = moment
        if not self._records or moment > self._last:
            self._last = moment
        self._records += 1
        # Request ids restart with the server, and only our own records have an x-request-id.
        key = record.request_id, record.x_request_id or self._starts
        if event == "request_begin":
            self._given_up += key in self._open
            self._remember(key, record)
        elif event == "request_memory_admitted":
            self._reserved = max(self._reserved, record.reserved_mib)
            self._remember(key, record)
        elif event in CLOSING_EVENTS:
            self._close(record, self._open.pop(key, None))
        elif event == "server_start":
            self._starts += 1
            self._last_start = max(moment, self._last_start or moment)

    def result(self) -> Json:
        # A request may still be waiting or running, unless the server has started again since.
        start, unclosed = self._last_start, self._open.values()
        never = [record for record in unclosed if start and record.timestamp < start]
        still_open = [record for record in unclosed if not (start and record.timestamp < start)]
        more = Counter(never_closed=len(never) + self._given_up, open=len(still_open))
        outcomes = self._outcomes + more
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
            "output_tokens": self._tokens,
            "peak_mib": {"requests": self._reserved, "host": self._host, "gpu": self._gpu},
            "slowest": [
                asdict(_ListedRequest.of(record))
                | {"latency_s": seconds, "output_tokens": record.output}
                for seconds, _, record in sorted(self._slowest, reverse=True)
            ],
            "never_closed": _latest(never),
            "open": _latest(still_open),
        }

    def _remember(self, key: tuple[int | None, str | int], record: Record) -> None:
        self._open[key] = record
        if len(self._open) > _MOST_OPEN:
            kept = dict(list(self._open.items())[_MOST_OPEN // 2 :])
            self._given_up, self._open = self._given_up + len(self._open) - len(kept), kept

    def _close(self, record: Record, before: Record | None) -> None:
        self._host, self._gpu = max(self._host, record.host_mib), max(self._gpu, record.gpu_mib)
        timing, histograms = record.timing, self._histograms
        admitted = timing.generation > 0 if timing else before and before.event != "request_begin"
        if timing and admitted:
            histograms["queue_s"].add(timing.queue)
        if record.event == "request_error":
            outcome = "failed" if admitted else "refused"
            if record.cause == "cancelled":
                outcome = "cancelled"
            self._outcomes[outcome] += 1
            if outcome in self._causes:
                _count(self._causes[outcome], record.cause or _gist(record.error))
            return
        _count(self._outcomes, record.finish_reason or "completed")
        self._tokens += record.output
        if timing:
            histograms["latency_s"].add(timing.total)
            if timing.first_text is not None:
                histograms["first_text_s"].add(timing.first_text)
            if timing.generation:
                histograms["tokens_per_s"].add(record.output / timing.generation)
            keep = heapq.heappush if len(self._slowest) < LISTED else heapq.heappushpop
            keep(self._slowest, (timing.total, self._records, record))


def _latest(records: list[Record]) -> list[Json]:
    latest = heapq.nlargest(LISTED, records, key=lambda each: each.timestamp)
    return [asdict(_ListedRequest.of(record)) for record in latest]


def _count(counts: Counter[str], kind: str) -> None:
    counts[kind if kind in counts or len(counts) < _MOST_KINDS else "other"] += 1


def _gist(error: str) -> str:
    """Makes a cause from a message by masking its numbers: llama-diffusion-http logs no cause."""
    return _NUMBER.sub("N", error.partition(":")[0])[:80] or "unknown"
