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
    read_paths = [path.resolve() for path in inputs if path]
    for flag, path in (("--json", options.json_file), ("--plot", options.plot)):
        if path is None:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise StartupError(f"{flag}: {path} is not a file in a folder that exists")
        if path.resolve() in read_paths:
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
            filled = [panel for panel in panels if panel.bars]
            _plot(filled, found["request"]["model"], options.plot)
    except OSError as error:
        target = error.filename or "the results"  # a full disk names no file
        raise StartupError(f"cannot write {target}: {system.reason(error)}") from None


def _plot(panels: Sequence[Panel], title: object, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * max(len(panels), 1), 3), layout="constrained")
    figure.suptitle(str(title), parse_math=False)
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), index)
        heights = list(panel.bars.values())
        bars = axes.bar(list(panel.bars), heights, yerr=_error_bars(panel))
        axes.bar_label(bars, [format(height, panel.form) for height in heights])
        axes.set(title=panel.title, xlabel=panel.axis, yticks=[], ymargin=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path)


def _error_bars(panel: Panel) -> list[list[float]] | None:
    """Returns how far each interval reaches below its bar's top, and how far above."""
    if not panel.intervals:
        return None
    below = [panel.bars[name] - low for name, (low, _) in panel.intervals.items()]
    above = [high - panel.bars[name] for name, (_, high) in panel.intervals.items()]
    return [below, above]
