"""Ends a completion at a line, in the ways that editors ask for."""

from dataclasses import dataclass
from typing import Literal

# "limit" is reported as a reply that was cut short, and "block" as one that is whole.
LineEnd = Literal["limit", "block"]


@dataclass(frozen=True, kw_only=True)
class LineLimits:
    least_indent: int = 0  # of every line after the first, in spaces or tabs
    seconds: float = 0  # from the first token, after which the line that is open is the last
    one_block: bool = False  # it ends before unindented text that follows a blank line

    def __bool__(self) -> bool:
        return bool(self.least_indent or self.seconds or self.one_block)


class Lines:
    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._held = ""  # from a line break on, until the next line shows whether it belongs
        self._has_text = False
        self.is_overdue = False
        self.end: LineEnd | None = None

    def feed(self, text: str) -> str:
        """Returns what belongs to the reply."""
        if not self._limits:
            return text
        passed = ""
        for character in text:
            if character == "\n" and self.is_overdue and self._has_text:
                self.end = "limit"
            elif character in "\r\n" or (self._held and character in " \t"):
                self._held += character
            elif not (self._held and self._ends_before(character)):
                passed += self.flush() + character
                self._has_text = self._has_text or not character.isspace()
            if self.end:
                self._held = ""
                break
        return passed

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _ends_before(self, character: str) -> bool:
        """Judges a line by its first character that is not white space."""
        indent = len(self._held.rpartition("\n")[2])
        # A chat model closes a code fence that nobody opened, and then explains the code.
        is_apart = self._held.count("\n") > 1 or character == "`"
        if indent < self._limits.least_indent:
            self.end = "limit"
        elif self._limits.one_block and self._has_text and not indent and is_apart:
            self.end = "block"
        return self.end is not None
