"""How far a download has come, for the log and for /health."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

log = structlog.get_logger()

_POLL_SECONDS = 0.5
_POLLS_PER_LINE = 20


class Progress:
    def __init__(self) -> None:
        self.summary: str | None = None  # such as "42% of 16.8 GB", while a download runs

    @contextmanager
    def following(self, total: int, missing: Callable[[], int]) -> Iterator[None]:
        """Follows a download by its size on disk, so another process may be the one that writes."""
        has_ended = threading.Event()

        def measure() -> None:
            self.summary = f"{100 * (total - missing()) // max(total, 1)}% of {in_words(total)}"

        def follow() -> None:
            polls = 0
            while not has_ended.wait(_POLL_SECONDS):
                measure()
                polls += 1
                # On a terminal, the hub's library draws a bar.
                if polls % _POLLS_PER_LINE == 0 and not sys.stderr.isatty():
                    log.info(f"downloaded {self.summary}")

        measure()
        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            has_ended.set()
            follower.join()
            self.summary = None


def in_words(size: int) -> str:
    """Returns a size in decimal units, as the hub shows it."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
