"""Formats a log's summary and a request's timeline for a terminal."""

from collections.abc import Iterator
from datetime import datetime

from denoised.cli.audit.tally import CLOSING_EVENTS, Json
from denoised.tables import printable, table

_COUNTS = {"outcomes": "Outcome", "refusals": "Refused for", "failures": "Failed for"}
_PERCENTILES = {
    "queue_s": "Queue, s",
    "first_text_s": "First text, s",
    "latency_s": "Latency, s",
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


def digest(found: Json) -> Iterator[str]:
    """Yields the paragraphs of the summary."""
    if not found["records"]:
        yield "There are no records."
        return
    yield (
        f"Requests: {found['requests']:,}. Tokens written: {found['output_tokens']:,}. "
        f"Starts of the server: {found['server_starts']:,}.\nFrom {found['from']} to {found['to']}"
    )
    for key, title in _COUNTS.items():
        if found[key]:
            yield table([title, "Requests"], found[key].items())
    if rows := [(title, *found[key].values()) for key, title in _PERCENTILES.items() if found[key]]:
        yield table(["", "Median", "90%", "99%", "Most"], rows)
    if peaks := [f"{size:,.0f} {_PEAKS[name]}" for name, size in found["peak_mib"].items() if size]:
        yield f"Peak memory in MiB: {', '.join(peaks)}"
    for key, title, columns in (
        ("slowest", "Slowest", {"latency_s": "Seconds", "output_tokens": "Tokens"}),
        ("never_closed", "Never closed", {"last_event": "Last record"}),
    ):
        shown = {"timestamp": title, "request_id": "Id", "x_request_id": "x-request-id"} | columns
        if found[key]:
            yield table(shown.values(), ([each[name] for name in shown] for each in found[key]))


def timelines(records: list[Json]) -> Iterator[str]:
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
        rows.append(("", "never closed", ""))
    name = f" ({first['x_request_id']})" if first.get("x_request_id") else ""
    heading = printable(f"Request {first.get('request_id')}{name}, at {first['timestamp']}")
    return f"{heading}\n{table(['Seconds', 'Record', ''], rows)}"


def _facts(record: Json) -> Iterator[str]:
    for path in _TIMELINE_KEYS:
        outer, _, name = path.rpartition(".")
        holder = record.get(outer) if outer else record
        if isinstance(holder, dict) and (value := holder.get(name)) not in (None, []):
            yield f"{name}={'+'.join(map(str, value)) if isinstance(value, list) else value}"
