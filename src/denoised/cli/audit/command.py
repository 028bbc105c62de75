"""`denoised audit`: prints a log's summary, or a request's timeline, as text or as JSON."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from denoised.cli.audit.records import STANDARD_INPUT, Entry, Reader
from denoised.cli.audit.tally import CLOSING_EVENTS, Json, Tally, written
from denoised.cli.options import AuditOptions
from denoised.cli.tables import printable, table
from denoised.errors import StartupError

_COUNTS = {"outcomes": "Outcome", "refusals": "Cause of refusal", "failures": "Cause of failure"}
_PERCENTILES = {
    "queue_s": "Seconds in the queue",
    "first_text_s": "Seconds to the first text",
    "latency_s": "Seconds to the end",
    "tokens_per_s": "Tokens a second",
}
_PEAKS = {
    "requests": "reserved for requests",
    "host": "in use on the host",
    "gpu": "in use on the GPU",
}
# What a timeline shows of a record, where the record has it.
_TIMELINE_KEYS = (
    "endpoint", "request.max_tokens", "request.stream", "queue.wait_ms", "queue_wait_ms",
    "waited_for", "finish_reason", "cause", "error", "tokens.prompt", "tokens.prompt_tokens",
    "tokens.output", "tokens.output_tokens", "steps",
)  # fmt: skip


def audit(names: Sequence[str], options: AuditOptions) -> int:
    """Prints the report. Returns 1 if no record matches."""
    if not names and sys.stdin.isatty():
        raise StartupError("name the files of an audit log, or pipe one in")
    reader, since = Reader(), options.since
    entries: Iterable[Entry] = reader.read(names or [STANDARD_INPUT])
    if since:
        entries = (entry for entry in entries if entry[0].timestamp >= since)
    if options.request is None:
        found = _digest(entries)
        paragraphs = list(_paragraphs(found))
    else:
        found = {"records": _records_of(options.request, entries)}
        paragraphs = list(_timelines(found["records"])) or ["No request has that id."]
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
    if rows := [(title, *found[key].values()) for key, title in _PERCENTILES.items() if found[key]]:
        yield table(["", "Median", "90%", "99%", "Maximum"], rows)
    if peaks := [f"{size:,.0f} {_PEAKS[name]}" for name, size in found["peak_mib"].items() if size]:
        yield f"Peak memory in MiB: {', '.join(peaks)}"
    last = {"last_event": "Last record"}
    for key, title, columns in (
        ("slowest", "The slowest requests", {"latency_s": "Seconds", "output_tokens": "Tokens"}),
        ("open", "Still waiting or running when the log ends", last),
        ("never_closed", "Never closed, as the server was killed and started again", last),
    ):
        shown = {"timestamp": "Time", "request_id": "Id", "x_request_id": "x-request-id"} | columns
        if found[key]:
            cells = ([each[name] for name in shown] for each in found[key])
            yield f"{title}:\n{table(shown.values(), cells)}"


def _timelines(records: list[Json]) -> Iterator[str]:
    """Returns a paragraph for each request. Several can share an id, after a restart."""
    requests: list[list[Json]] = []
    unclosed: dict[object, list[Json]] = {}
    for record in records:
        key = record.get("request_id"), record.get("x_request_id")
        if record["event"] == "request_begin" or key not in unclosed:
            requests.append([])
            unclosed[key] = requests[-1]
        unclosed[key].append(record)
        if record["event"] in CLOSING_EVENTS:
            del unclosed[key]
    return map(_timeline, requests)


def _timeline(records: list[Json]) -> str:
    first, shown, rows = records[0], set[str](), []
    began = datetime.fromisoformat(first["timestamp"])
    for record in records:
        elapsed = datetime.fromisoformat(record["timestamp"]) - began
        facts = [fact for fact in _facts(record) if fact not in shown]
        shown.update(facts)
        rows.append((f"+{elapsed.total_seconds():.3f}", record["event"], ", ".join(facts)))
    if records[-1]["event"] not in CLOSING_EVENTS:
        rows.append(("", "no closing record", "it is still open, or the server was killed"))
    name = f" ({first['x_request_id']})" if first.get("x_request_id") else ""
    heading = printable(f"Request {first.get('request_id')}{name}, at {first['timestamp']}")
    return f"{heading}\n{table(['Seconds', 'Record', ''], rows)}"


def _facts(record: Json) -> Iterator[str]:
    for path in _TIMELINE_KEYS:
        outer, _, name = path.rpartition(".")
        holder = record.get(outer) if outer else record
        if isinstance(holder, dict) and (value := holder.get(name)) not in (None, []):
            yield f"{name}={'+'.join(map(str, value)) if isinstance(value, list) else value}"
