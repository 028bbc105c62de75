"""Columns for a terminal."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Text from a file must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Columns of numbers are aligned to the right."""
    columns = []
    for title, *values in zip(titles, *rows, strict=True):
        cells = [str(title), *map(_cell, values)]
        align = str.rjust if any(isinstance(each, int | float) for each in values) else str.ljust
        columns.append([align(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3f}" if value < 1 else f"{value:.3g}"
    return "-" if value is None else printable(str(value))
