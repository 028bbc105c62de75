"""Sums up each preset's replies, as figures, as a table and as panels of a plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import sqrt

from denoised.cli.client.results import Panel
from denoised.cli.eval.grading import is_right
from denoised.cli.eval.journal import SavedReply
from denoised.cli.examples import Example
from denoised.cli.options import Match
from denoised.cli.tables import table

# An example, and its reply under each preset.
Outcome = tuple[Example, Mapping[str, SavedReply]]

_Z = 1.959964  # for 95%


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
    def marks(name: str) -> list[bool]:
        return [is_right(by[name].reply, e.expected, match) for e, by in outcomes if e.expected]

    own, right = [by[preset] for _, by in outcomes], marks(preset)
    has_exact, tokens = "exact" in outcomes[0][1], sum(each.tokens for each in own)
    pairs = list(zip(marks("exact"), right, strict=True)) if has_exact else []
    same = [by["exact"].reply == by[preset].reply for _, by in outcomes if has_exact]
    return Summary(
        preset=preset,
        prompts=len(own),
        graded=len(right),
        accuracy=sum(right) / len(right) if right else None,
        accuracy_interval=wilson_interval(sum(right), len(right)) if right else None,
        lost=pairs.count((True, False)) if pairs else None,
        gained=pairs.count((False, True)) if pairs else None,
        agreement=sum(same) / len(same) if same else None,
        tokens_per_step=tokens / max(sum(each.steps for each in own), 1),
        tokens_per_s=tokens / sum(each.seconds for each in own),
        cut_off=sum(each.finish_reason == "length" for each in own),
    )


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """Unlike the usual one, it stays honest with few answers, or with all of them right."""
    middle = (right + _Z**2 / 2) / (total + _Z**2)
    half = _Z * sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    return (middle - half if right else 0.0), (middle + half if right < total else 1.0)


def summary_table(summaries: Sequence[Summary]) -> str:
    def cells(each: Summary) -> dict[str, str]:
        row = {"Preset": each.preset}
        if interval := each.accuracy_interval:
            row |= {
                "Right": f"{each.accuracy:.0%}",
                "95% interval": "{:.0%} to {:.0%}".format(*interval),
            }
        if each.lost is not None:
            row["Lost / gained"] = f"{each.lost} / {each.gained}"
        if each.agreement is not None:
            row["Same as exact"] = f"{each.agreement:.0%}"
        return row | {
            "Tokens a step": f"{each.tokens_per_step:.2f}",
            "Tokens a second": f"{each.tokens_per_s:.1f}",
            "Cut off": str(each.cut_off),
        }

    rows = list(map(cells, summaries))
    return table(rows[0], (row.values() for row in rows), markdown=True)


def panels(summaries: Sequence[Summary]) -> list[Panel]:
    def bars(name: str) -> dict[str, float]:
        return {s.preset: value for s in summaries if (value := getattr(s, name)) is not None}

    intervals = {s.preset: s.accuracy_interval for s in summaries if s.accuracy_interval}
    return [
        Panel(
            title="Right, with 95% interval", form=".0%", bars=bars("accuracy"), intervals=intervals
        ),
        Panel(title="Same as exact", form=".0%", bars=bars("agreement")),
        Panel(title="Tokens a step", form=".2f", bars=bars("tokens_per_step")),
        Panel(title="Tokens a second", form=".1f", bars=bars("tokens_per_s")),
    ]
