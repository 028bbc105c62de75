"""Finds stop strings and markers in streamed text."""

from collections.abc import Collection


def scan(text: str, wanted: Collection[str]) -> tuple[str, str | None, str]:
    """Splits `text` into what is surely plain, the first wanted string, and the rest.

    Where none is found, the rest is the end of `text` that might yet become one. The string that
    is complete first wins, so the result does not depend on how the text was cut.
    """
    found = [(start + len(each), start, each) for each in wanted if (start := text.find(each)) >= 0]
    if found:
        end, start, each = min(found)
        return text[:start], each, text[end:]
    held = min((_partial_start(text, each) for each in wanted), default=len(text))
    return text[:held], None, text[held:]


def _partial_start(text: str, wanted: str) -> int:
    start = text.find(wanted[0], max(len(text) - len(wanted) + 1, 0))
    while start >= 0 and not wanted.startswith(text[start:]):
        start = text.find(wanted[0], start + 1)
    return len(text) if start < 0 else start
