"""Saves a command's results as JSON and as a plot."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from denoised._version import find_version
from denoised.cli.options import ClientOptions
from denoised.errors import StartupError
from denoised.host import system


@dataclass(frozen=True, kw_only=True)
class Panel:
    """One bar chart."""

    title: str
    form: str  # of its numbers, for `format`
    bars: dict[str, float]
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    axis: str = ""


def check_outputs(options: ClientOptions, *inputs: Path | None) -> None:
    """Rejects bad options now, not after minutes of measuring."""
    for flag, path in (("--json", options.json_file), ("--plot", options.plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise StartupError(f"{flag}: {path} is not a file in a folder that exists")
        if path and any(each and each.resolve() == path.resolve() for each in inputs):
            raise StartupError(f"{flag}: this command reads {path}; name another file")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError(f"--plot: {options.plot} must end in .png, .svg or .pdf")
    if options.plot and not find_spec("matplotlib"):
        raise StartupError("--plot needs matplotlib; run pip install matplotlib")


def save(options: ClientOptions, found: dict[str, Any], panels: Sequence[Panel]) -> None:
    try:
        if options.json_file:
            text = json.dumps({"version": find_version()} | found, indent=2)
            options.json_file.write_text(text + "\n")
        if options.plot:
            _plot([each for each in panels if each.bars], found["request"]["model"], options.plot)
    except OSError as error:
        target = error.filename or "the results"  # a full disk names no file
        raise StartupError(f"cannot write {target}: {system.reason(error)}") from None


def _plot(panels: Sequence[Panel], title: object, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * max(len(panels), 1), 3), layout="constrained")
    figure.suptitle(str(title), parse_math=False)
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), index)
        ends = [(panel.bars[name], *interval) for name, interval in panel.intervals.items()]
        errors = [[at - low for at, low, _ in ends], [high - at for at, _, high in ends]]
        bars = axes.bar([*panel.bars], [*panel.bars.values()], yerr=errors if ends else None)
        axes.bar_label(bars, [format(each, panel.form) for each in panel.bars.values()])
        axes.set(title=panel.title, xlabel=panel.axis, yticks=[], ymargin=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path)
