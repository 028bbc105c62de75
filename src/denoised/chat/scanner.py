"""Finds stop strings and markers in streamed text."""

import copy
from collections.abc import Collection, Iterable


def scan(text: str, wanted: Collection[str]) -> tuple[str, str | None, str]:
    """Splits `text` into what is surely plain, the first wanted string, and the rest.

    Where none is found, the rest is the end of `text` that might yet become one. The string that
    is complete first wins, so the result does not depend on how the text was cut.
    """
    for string in wanted:
        if string[0] in text:
            break
    else:
        return text, None, ""  # most tokens end here, which saves making a scanner
    scanner = Scanner(wanted)
    plain, found = scanner.feed(text)
    return plain, found, scanner.held


class Scanner:
    """Does what `scan` does for a text that comes in pieces, and tries each position only once."""

    def __init__(self, wanted: Iterable[str]) -> None:
        self.held = ""
        # For each string, how many of the last held characters may be its start.
        self._begun = dict.fromkeys(wanted, 0)

    def feed(self, piece: str) -> tuple[str, str | None]:
        """Returns the text that is now surely plain, and the string that follows it, if any."""
        if not self._begun:
            return piece, None
        text = self.held + piece
        begun = {}
        matches = []
        for wanted, length in self._begun.items():
            earliest = len(self.held) - length
            start = text.find(wanted, earliest)
            if start >= 0:
                matches.append((start + len(wanted), start, wanted))
            begun[wanted] = len(text) - _partial_start(text, wanted, earliest)
        if matches:
            end, start, wanted = min(matches)
            self.held = text[end:]
            return text[:start], wanted
        plain_length = len(text) - max(begun.values(), default=0)
        self.held = text[plain_length:]
        self._begun = begun
        return text[:plain_length], None

    def flush(self) -> str:
        """Returns the held text, as nothing can complete it any more."""
        held = self.held
        self.held = ""
        self._begun = dict.fromkeys(self._begun, 0)
        return held

    def copy(self) -> "Scanner":
        return copy.copy(self)  # its methods replace its dictionary, and never change it


class Unread:
    """The text that the parser has been given, and has not yet read."""

    def __init__(self) -> None:
        self.text = ""
        self.padding = ""  # is dropped if it comes next

    def read_to(self, wanted: Collection[str]) -> tuple[str, str | None]:
        """Takes the text that is surely plain, and the wanted string that follows it, if any."""
        plain, found, self.text = scan(self.text, wanted)
        return plain, found

    def take(self) -> str:
        text = self.text
        self.text = ""
        return text

    def put_back(self, text: str) -> None:
        self.text = text + self.text

    def drop_padding(self) -> bool:
        """Returns False, and drops nothing, while the text may be only the padding's start."""
        padding = self.padding
        if len(self.text) < len(padding) and padding.startswith(self.text):
            return False
        if padding.isspace() and not self.text.startswith(padding):
            padding = "\n"  # a model may write one line break where its template has two
        self.text = self.text.removeprefix(padding)
        self.padding = ""
        return True


def _partial_start(text: str, wanted: str, earliest: int) -> int:
    """Returns where the longest end of `text` that starts `wanted` begins."""
    start = text.find(wanted[0], max(len(text) - len(wanted) + 1, earliest))
    while start >= 0 and not wanted.startswith(text[start:]):
        start = text.find(wanted[0], start + 1)
    return len(text) if start < 0 else start
