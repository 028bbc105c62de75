"""The audit log: one JSON object a line, to stderr and to a file."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import structlog

from denoised.telemetry.logs import on_terminal, stderr
from denoised.telemetry.sink import LineSink

FORMAT_VERSION = 1


class _Destinations:
    def __init__(self, path: Path | None) -> None:
        self.file = LineSink(path) if path else None

    def info(self, line: str) -> None:
        if not on_terminal():  # there a request is one readable line
            stderr().write(f"[audit] {line}", is_record=True)
        if self.file:
            self.file.write(line, is_record=True)


class AuditLog:
    def __init__(self, path: Path | None) -> None:
        self._destinations = _Destinations(path)
        self._logger = structlog.wrap_logger(
            self._destinations,
            processors=[_stamp, structlog.processors.JSONRenderer(separators=(",", ":"))],
            wrapper_class=structlog.BoundLogger,
        )

    def write(self, event: str, fields: dict[str, Any]) -> None:
        self._logger.info(event, **fields)

    @property
    def lost_records(self) -> int:
        """Summed over the file and stderr."""
        return sum(sink.lost_records for sink in (stderr(), self._destinations.file) if sink)

    def reopen(self) -> None:
        if self._destinations.file:
            self._destinations.file.reopen()

    def flush(self) -> None:
        if self._destinations.file:
            self._destinations.file.flush()


def _stamp(_: object, __: str, record: structlog.typing.EventDict) -> dict[str, Any]:
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return {"event": record["event"], "format_version": FORMAT_VERSION, "timestamp": now, **record}
