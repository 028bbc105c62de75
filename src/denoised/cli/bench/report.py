"""Rounds as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from denoised import tables
from denoised.cli.bench.rounds import Round

_COLUMNS = {
    "clients": ("Clients", "d"),
    "first_text_s": ("First text, s", ".2f"),
    "reply_s": ("Reply, s", ".2f"),
    "tokens_per_s": ("Tokens a second", ".1f"),
    "reply_tokens": ("Tokens a reply", ".1f"),
    "steps": ("Steps a reply", ".1f"),
    "peak_memory_mib": ("Peak MiB", ".0f"),
}


def table(rounds: Sequence[Round]) -> str:
    def cells(each: Round) -> list[str | None]:
        values = ((getattr(each, name), form) for name, (_, form) in _COLUMNS.items())
        return [None if value is None else format(value, form) for value, form in values]

    titles = [title for title, _ in _COLUMNS.values()]
    return tables.table(titles, map(cells, rounds), markdown=True)


def plot(rounds: Sequence[Round], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for index, name in enumerate(("tokens_per_s", "reply_s", "first_text_s"), 1):
        (heading, form), axes = _COLUMNS[name], figure.add_subplot(1, 3, index)
        known = [each for each in rounds if getattr(each, name) is not None]
        bars = axes.bar([str(r.clients) for r in known], [getattr(r, name) for r in known])
        axes.bar_label(bars, fmt=f"%{form}")
        axes.set(title=heading, xlabel="Clients", yticks=[], ymargin=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path)
