"""Sums up each preset's replies, as figures, as a table and as panels of a plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any

from denoised.cli.client.results import Panel
from denoised.cli.eval.grading import is_right
from denoised.cli.eval.journal import SavedReply
from denoised.cli.examples import Example
from denoised.cli.options import Match
from denoised.cli.tables import table

_Z = 1.959964  # for 95%


@dataclass(frozen=True)
class Outcome:
    example: Example
    replies: Mapping[str, SavedReply]  # by preset


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A figure is None where there are no expected answers, or no `exact` to compare with."""

    preset: str
    prompts: int
    graded: int
    accuracy: float | None
    accuracy_interval: tuple[float, float] | None
    lost: int | None  # answers that `exact` has right, and this preset wrong
    gained: int | None
    agreement: float | None  # the share of replies that are those of `exact`, to the letter
    tokens_per_step: float
    tokens_per_s: float
    cut_off: int  # replies that reached the output limit


def summarise(preset: str, outcomes: Sequence[Outcome], match: Match) -> Summary:
    replies = [outcome.replies[preset] for outcome in outcomes]
    tokens = sum(reply.tokens for reply in replies)
    steps = sum(reply.steps for reply in replies)
    marks = _marks(preset, outcomes, match)
    against_exact = []  # for each graded prompt, the mark of `exact` and that of this preset
    same = []
    if "exact" in outcomes[0].replies:
        against_exact = list(zip(_marks("exact", outcomes, match), marks, strict=True))
        for outcome in outcomes:
            same.append(outcome.replies["exact"].reply == outcome.replies[preset].reply)
    return Summary(
        preset=preset,
        prompts=len(replies),
        graded=len(marks),
        accuracy=_share(marks),
        accuracy_interval=wilson_interval(marks.count(True), len(marks)) if marks else None,
        lost=against_exact.count((True, False)) if against_exact else None,
        gained=against_exact.count((False, True)) if against_exact else None,
        agreement=_share(same),
        tokens_per_step=tokens / max(steps, 1),
        tokens_per_s=tokens / sum(reply.seconds for reply in replies),
        cut_off=[reply.finish_reason for reply in replies].count("length"),
    )


def _marks(preset: str, outcomes: Sequence[Outcome], match: Match) -> list[bool]:
    """Says of each prompt that has an expected answer whether the preset's reply is right."""
    return [
        is_right(outcome.replies[preset].reply, outcome.example.expected, match)
        for outcome in outcomes
        if outcome.example.expected
    ]


def _share(flags: list[bool]) -> float | None:
    return flags.count(True) / len(flags) if flags else None


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """Unlike the normal approximation, Wilson's holds for few answers, or for all of them right."""
    middle = (right + _Z**2 / 2) / (total + _Z**2)
    half = _Z * sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    low = middle - half if right else 0.0
    high = middle + half if right < total else 1.0
    return low, high


def summary_table(summaries: Sequence[Summary]) -> str:
    rows = list(map(_cells, summaries))
    return table(rows[0].keys(), [row.values() for row in rows], markdown=True)


def _cells(summary: Summary) -> dict[str, str]:
    row = {"Preset": summary.preset}
    if summary.accuracy_interval:
        low, high = summary.accuracy_interval
        row["Right"] = f"{summary.accuracy:.0%}"
        row["95% interval"] = f"{low:.0%} to {high:.0%}"
    if summary.lost is not None:
        row["Lost / gained"] = f"{summary.lost} / {summary.gained}"
    if summary.agreement is not None:
        row["Same as exact"] = f"{summary.agreement:.0%}"
    row["Tokens a step"] = f"{summary.tokens_per_step:.2f}"
    row["Tokens a second"] = f"{summary.tokens_per_s:.1f}"
    row["Cut off"] = str(summary.cut_off)
    return row


def panels(summaries: Sequence[Summary]) -> list[Panel]:
    def by_preset(figure: str) -> dict[str, Any]:
        values = {summary.preset: getattr(summary, figure) for summary in summaries}
        return {preset: value for preset, value in values.items() if value is not None}

    return [
        Panel(
            title="Right, with 95% interval",
            form=".0%",
            bars=by_preset("accuracy"),
            intervals=by_preset("accuracy_interval"),
        ),
        Panel(title="Same as exact", form=".0%", bars=by_preset("agreement")),
        Panel(title="Tokens a step", form=".2f", bars=by_preset("tokens_per_step")),
        Panel(title="Tokens a second", form=".1f", bars=by_preset("tokens_per_s")),
    ]
