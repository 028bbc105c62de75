"""Writes lines from a thread, so that a full disk or an unread pipe never stops the server."""

import os
import queue
import threading
from contextlib import suppress
from pathlib import Path

import structlog

from denoised.errors import StartupError
from denoised.host import system

log = structlog.get_logger()

_STDERR = 2
# Without O_BINARY, Windows writes each newline as two bytes.
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_BACKLOG_BYTES = 8 << 20
_FLUSH_SECONDS = 2.0


class LineSink:
    def __init__(self, path: Path | None = None) -> None:
        """Without a path, the sink writes to stderr."""
        self._path = path
        self._torn = False  # the last line lacks its end
        try:
            self._descriptor = self._open() if path else _STDERR
        except OSError as error:
            raise StartupError(
                f"cannot write --audit-log {path}: {error.strerror}; give another path"
            ) from None
        self._lines: queue.SimpleQueue[tuple[bytes, bool] | threading.Event] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._backlog = 0
        self._reopen_wanted = False
        self._is_failing = False
        self.lost_records = 0
        threading.Thread(target=self._work, daemon=True).start()

    def write(self, line: str, *, is_record: bool = False) -> None:
        data = line.encode(errors="replace") + b"\n"
        with self._lock:
            if self._backlog + len(data) > _BACKLOG_BYTES:
                if is_record:
                    self.lost_records += 1
                return
            self._backlog += len(data)
        self._lines.put((data, is_record))

    def reopen(self) -> None:
        self._reopen_wanted = True

    def flush(self) -> None:
        """Waits a short while for all that was written so far."""
        reached = threading.Event()
        self._lines.put(reached)
        reached.wait(_FLUSH_SECONDS)

    def _work(self) -> None:
        while True:
            item = self._lines.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            data, is_record = item
            written = self._append(data)
            with self._lock:
                self._backlog -= len(data)
                if is_record and not written:
                    self.lost_records += 1

    def _append(self, data: bytes) -> bool:
        try:
            self._follow_rotation()
            if self._torn:
                data = b"\n" + data
            while data:
                count = os.write(self._descriptor, data)
                self._torn = not data[:count].endswith(b"\n")
                data = data[count:]
        except OSError as error:
            if self._path and not self._is_failing:
                reason = system.reason(error)
                log.error(
                    f"cannot write --audit-log {self._path}: {reason}; records are being lost"
                )
            self._is_failing = True
            return False
        if self._path and self._is_failing:
            log.warning(f"{self._path} is written again; records lost: {self.lost_records}")
        self._is_failing = False
        return True

    def _follow_rotation(self) -> None:
        if not self._path:
            return
        with suppress(OSError):  # then the old file is better than none
            same = self._path.exists() and os.path.samestat(
                self._path.stat(), os.fstat(self._descriptor)
            )
            if self._reopen_wanted or not same:
                old = self._descriptor
                self._descriptor = self._open()
                self._reopen_wanted = False
                os.close(old)

    def _open(self) -> int:
        assert self._path
        descriptor = os.open(self._path, _APPEND, 0o644)
        self._torn = False
        if os.fstat(descriptor).st_size and os.access(self._path, os.R_OK):
            with self._path.open("rb") as file:
                file.seek(-1, os.SEEK_END)
                self._torn = file.read(1) != b"\n"
        return descriptor
