"""Formats tables for a terminal."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file cannot control the terminal."""
    return "".join(map(_printable_character, text))


def table(
    titles: Iterable[str], rows: Iterable[Iterable[object]], *, markdown: bool = False
) -> str:
    """Formats a table. Numeric columns are right-aligned, and in Markdown all columns are."""
    columns = [
        _column(str(title), values, markdown=markdown)
        for title, *values in zip(titles, *rows, strict=True)
    ]
    lines = []
    for cells in zip(*columns, strict=True):
        if markdown:
            lines.append(f"| {' | '.join(cells)} |")
        else:
            lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _printable_character(character: str) -> str:
    return character if character.isprintable() else character.encode("unicode_escape").decode()


def _column(title: str, values: list[object], *, markdown: bool) -> list[str]:
    cells = [title]
    if markdown:
        cells.append("-" * len(title))
    cells += map(_cell, values)
    width = max(map(len, cells))
    if markdown or any(isinstance(value, int | float) for value in values):
        return [cell.rjust(width) for cell in cells]
    return [cell.ljust(width) for cell in cells]


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if not isinstance(value, float):
        return printable(str(value))
    if value >= 100:
        return f"{value:,.0f}"
    if value < 1:
        return f"{value:.3f}"
    return f"{value:.3g}"
