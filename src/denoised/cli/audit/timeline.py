"""Shows the records of one request, in the order and at the times that they were written."""

from collections.abc import Iterator
from datetime import datetime

from denoised.cli.audit.tally import CLOSING_EVENTS, Json
from denoised.cli.tables import printable, table

# What a timeline shows of a record, where the record has it.
_KEYS = (
    "endpoint", "request.max_tokens", "request.stream", "queue.wait_ms", "queue_wait_ms",
    "waited_for", "finish_reason", "cause", "error", "tokens.prompt", "tokens.prompt_tokens",
    "tokens.output", "tokens.output_tokens", "steps",
)  # fmt: skip
_KEYS_UNLESS_ZERO = ("context_growths", "pauses", "timing_s.paused")


def timelines(records: list[Json]) -> list[str]:
    """Returns a paragraph for each request. Several can share an id, after a restart."""
    requests: list[list[Json]] = []
    unclosed: dict[object, list[Json]] = {}
    for record in records:
        key = (record.get("request_id"), record.get("x_request_id"))
        if record["event"] == "request_begin" or key not in unclosed:
            unclosed[key] = []
            requests.append(unclosed[key])
        unclosed[key].append(record)
        if record["event"] in CLOSING_EVENTS:
            del unclosed[key]
    return [_timeline(request) for request in requests]


def _timeline(records: list[Json]) -> str:
    first = records[0]
    began = datetime.fromisoformat(first["timestamp"])
    shown: set[str] = set()
    rows = []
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
    for path in _KEYS + _KEYS_UNLESS_ZERO:
        outer, _, name = path.rpartition(".")
        holder = record.get(outer) if outer else record
        value = holder.get(name) if isinstance(holder, dict) else None
        if value in (None, []) or (value == 0 and path in _KEYS_UNLESS_ZERO):
            continue
        if isinstance(value, list):
            value = "+".join(map(str, value))
        yield f"{name}={value}"
