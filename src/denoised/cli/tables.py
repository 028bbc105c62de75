"""Formats tables for a terminal."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file cannot control the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(
    titles: Iterable[str], rows: Iterable[Iterable[object]], *, markdown: bool = False
) -> str:
    """Formats a table. Numeric columns are right-aligned, and in Markdown all columns are."""
    columns = []
    for title, *values in zip(titles, *rows, strict=True):
        cells = [str(title), *["-" * len(str(title))] * markdown, *map(_cell, values)]
        is_numeric = markdown or any(isinstance(each, int | float) for each in values)
        align = str.rjust if is_numeric else str.ljust
        columns.append([align(cell, max(map(len, cells))) for cell in cells])
    lines = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(c)} |" if markdown else "  ".join(c).rstrip() for c in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3f}" if value < 1 else f"{value:.3g}"
    return "-" if value is None else printable(str(value))
