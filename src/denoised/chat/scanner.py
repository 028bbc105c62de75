"""Finds stop strings and markers in streamed text."""

import copy
from collections.abc import Collection, Iterable


def scan(text: str, wanted: Collection[str]) -> tuple[str, str | None, str]:
    """Splits `text` into what is surely plain, the first wanted string, and the rest.

    Where none is found, the rest is the end of `text` that might yet become one. The string that
    is complete first wins, so the result does not depend on how the text was cut.
    """
    scanner = Scanner(wanted)
    plain, found = scanner.feed(text)
    return plain, found, scanner.held


class Scanner:
    """Does what `scan` does for a text that comes in pieces, and tries each place only once."""

    def __init__(self, wanted: Iterable[str]) -> None:
        self.held = ""
        # For each string, how many of the last held characters may be its start.
        self._begun = dict.fromkeys(wanted, 0)

    def feed(self, piece: str) -> tuple[str, str | None]:
        """Returns the text that is now surely plain, and the string that follows it, if any."""
        text, begun, found = self.held + piece, {}, []
        for wanted, length in self._begun.items():
            earliest = len(self.held) - length
            if (start := text.find(wanted, earliest)) >= 0:
                found.append((start + len(wanted), start, wanted))
            begun[wanted] = len(text) - _partial_start(text, wanted, earliest)
        if found:
            end, start, wanted = min(found)
            self.held = text[end:]
            return text[:start], wanted
        plain = len(text) - max(begun.values(), default=0)
        self.held, self._begun = text[plain:], begun
        return text[:plain], None

    def flush(self) -> str:
        """Gives up the held text, as nothing can complete it any more."""
        held, self.held = self.held, ""
        self._begun = dict.fromkeys(self._begun, 0)
        return held

    def copy(self) -> "Scanner":
        return copy.copy(self)  # its methods replace its dictionary, and never change it


def _partial_start(text: str, wanted: str, earliest: int) -> int:
    start = text.find(wanted[0], max(len(text) - len(wanted) + 1, earliest))
    while start >= 0 and not wanted.startswith(text[start:]):
        start = text.find(wanted[0], start + 1)
    return len(text) if start < 0 else start
