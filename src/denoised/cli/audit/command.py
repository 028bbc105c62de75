"""`denoised audit`: prints a log's summary, or a request's timeline, as text or as JSON."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence

from denoised.cli.audit.records import STANDARD_INPUT, Entry, Reader
from denoised.cli.audit.tally import Json, Tally, written
from denoised.cli.audit.timeline import timelines
from denoised.cli.options import AuditOptions
from denoised.cli.tables import table
from denoised.errors import StartupError

_COUNTS = {"outcomes": "Outcome", "refusals": "Cause of refusal", "failures": "Cause of failure"}
_PERCENTILES = {
    "queue_s": "Seconds in the queue",
    "paused_s": "Seconds paused, if at all",
    "first_text_s": "Seconds to the first text",
    "latency_s": "Seconds to the end",
    "tokens_per_s": "Tokens a second",
}
_GROWTH = (
    "Requests whose context grew: {grown_requests:,}. Growths: {context_growths:,}.\n"
    "Requests paused for lack of memory: {paused_requests:,}. Pauses: {pauses:,}. "
    "Seconds paused: {total_paused_s:,.1f}."
)
_PEAKS = {
    "requests": "reserved for requests",
    "host": "in use on the host",
    "gpu": "in use on the GPU",
}
# The lists of single requests: each one's title, and its own columns.
_LISTS = {
    "slowest": ("The slowest requests", {"latency_s": "Seconds", "output_tokens": "Tokens"}),
    "open": ("Still waiting or running when the log ends", {"last_event": "Last record"}),
    "never_closed": (
        "Never closed, as the server was killed and started again",
        {"last_event": "Last record"},
    ),
}
_REQUEST_COLUMNS = {"timestamp": "Time", "request_id": "Id", "x_request_id": "x-request-id"}


def audit(names: Sequence[str], options: AuditOptions) -> int:
    """Prints the report. Returns 1 if no record matches."""
    if not names and sys.stdin.isatty():
        raise StartupError("name the files of an audit log, or pipe one in")
    reader = Reader()
    entries: Iterable[Entry] = reader.read(names or [STANDARD_INPUT])
    if since := options.since:
        entries = ((record, line) for record, line in entries if record.timestamp >= since)
    if options.request is None:
        found = _digest(entries)
        paragraphs = list(_paragraphs(found))
    else:
        found = {"records": _records_of(options.request, entries)}
        paragraphs = timelines(found["records"]) or ["No request has that id."]
    if options.print_json:
        print(json.dumps(found | {"skipped_lines": reader.skipped}, indent=2))
    else:
        skipped = "Skipped lines: {damaged:,} damaged, {other:,} that are not audit records"
        print(*paragraphs, skipped.format(**reader.skipped), sep="\n\n")
    return 0 if found["records"] else 1


def _digest(entries: Iterable[Entry]) -> Json:
    tally = Tally()
    for record, _ in entries:
        tally.add(record)
    return tally.result()


def _records_of(name: str, entries: Iterable[Entry]) -> list[Json]:
    return [
        json.loads(line) | {"timestamp": written(record.timestamp)}
        for record, line in entries
        if record.request_id is not None and name in (record.x_request_id, str(record.request_id))
    ]


def _paragraphs(found: Json) -> Iterator[str]:
    """Yields the paragraphs of the summary."""
    if not found["records"]:
        yield "No audit records were found. Check the files, and --since if you gave it."
        return
    yield (
        f"Requests: {found['requests']:,}. Tokens written: {found['output_tokens']:,}. "
        f"Server starts: {found['server_starts']:,}.\nFrom {found['from']} to {found['to']}"
    )
    for key, title in _COUNTS.items():
        if found[key]:
            yield table([title, "Requests"], found[key].items())
    if found["keys"]:
        uses = [(name, *use.values()) for name, use in found["keys"].items()]
        yield table(["API key", "Requests", "Prompt tokens", "Cached", "Written"], uses)
    rows = [(title, *found[key].values()) for key, title in _PERCENTILES.items() if found[key]]
    if rows:
        yield table(["", "Median", "90%", "99%", "Maximum"], rows)
    if found["grown_requests"] or found["paused_requests"]:
        yield _GROWTH.format(**found)
    peaks = [f"{size:,.0f} {_PEAKS[name]}" for name, size in found["peak_mib"].items() if size]
    if peaks:
        yield f"Peak memory in MiB: {', '.join(peaks)}"
    for key, (title, own_columns) in _LISTS.items():
        if found[key]:
            columns = _REQUEST_COLUMNS | own_columns
            cells = [[request[name] for name in columns] for request in found[key]]
            yield f"{title}:\n{table(columns.values(), cells)}"
