"""`denoised audit`"""

import json
import sys
from collections.abc import Iterable, Sequence

from denoised.cli.audit import text
from denoised.cli.audit.records import STANDARD_INPUT, Entry, Reader
from denoised.cli.audit.tally import Json, Tally, written
from denoised.cli.options import AuditOptions
from denoised.errors import StartupError


def audit(names: Sequence[str], options: AuditOptions) -> int:
    """Prints a summary, or one request's timeline. Returns 1 if no record matches."""
    if not names and sys.stdin.isatty():
        raise StartupError("name the files of an audit log, or pipe one in")
    reader, since = Reader(), options.since
    entries: Iterable[Entry] = reader.read(names or [STANDARD_INPUT])
    if since:
        entries = (entry for entry in entries if entry[0].timestamp >= since)
    if options.request is None:
        found = _digest(entries)
        paragraphs = list(text.digest(found))
    else:
        found = {"records": _records_of(options.request, entries)}
        paragraphs = list(text.timelines(found["records"])) or ["No request has that id."]
    if options.print_json:
        print(json.dumps(found | {"skipped_lines": reader.skipped}, indent=2))
    else:
        skipped = "Skipped lines: {damaged:,} damaged, {other:,} of other kinds"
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
