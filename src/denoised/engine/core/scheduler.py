"""Chooses what runs next: a batch of whole segments, or a part of one long pass.

A masked model's full pass cannot be split into chunks of rows, so a long one is cut between its
layers. After each part, the other requests get as much time as that part took.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

_PART_SECONDS = 0.25
_LONG_SECONDS = 0.5  # a pass that should take longer than this is cut
_MANY_ROWS = 128  # with fewer, a pass is not cut, and its time says little about longer ones


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a job wants run next."""

    rows: int
    layers_done: int = 0  # of a pass that is cut


@dataclass(frozen=True, kw_only=True)
class Step:
    jobs: list[int]
    rows: int
    layers: range | None = None  # of a pass that is cut; None is all layers


class Scheduler:
    def __init__(self, layers: int, has_room: Callable[[int, int], bool]) -> None:
        """`has_room` says whether a step can take that many segments and rows."""
        self._layers = layers
        self._has_room = has_room
        self._row_seconds = 1.0  # in one layer; until it is measured, we take it to be slow
        self._batch_seconds_left = 0.0  # before the next part of a long pass
        self._order: list[int] = []  # the jobs that have waited longest are first

    def choose(self, demands: Mapping[int, Demand]) -> Step:
        waiting = [job for job in dict.fromkeys([*self._order, *demands]) if job in demands]
        long = [job for job in waiting if self._is_long(demands[job])]
        short = [job for job in waiting if job not in long]
        if long and (not short or self._batch_seconds_left <= 0):
            step = self._part_of(long[0], demands[long[0]])
        else:
            step = self._batch_of(short, demands)
        left_out = [job for job in waiting if job not in step.jobs]
        self._order = left_out + [job for job in waiting if job in step.jobs]
        return step

    def record(self, step: Step, seconds: float) -> None:
        if step.layers:
            self._batch_seconds_left = seconds
        else:
            self._batch_seconds_left -= seconds
        if step.rows >= _MANY_ROWS:
            layers = len(step.layers) if step.layers else self._layers
            self._row_seconds = seconds / step.rows / layers

    def _part_of(self, job: int, demand: Demand) -> Step:
        count = max(int(_PART_SECONDS / (demand.rows * self._row_seconds)), 1)
        layers = range(demand.layers_done, min(demand.layers_done + count, self._layers))
        return Step(jobs=[job], rows=demand.rows, layers=layers)

    def _batch_of(self, jobs: list[int], demands: Mapping[int, Demand]) -> Step:
        chosen: list[int] = []
        rows = 0
        for job in jobs:
            if not chosen or self._has_room(len(chosen) + 1, rows + demands[job].rows):
                chosen.append(job)
                rows += demands[job].rows
        return Step(jobs=sorted(chosen), rows=rows)  # a steady order keeps the graph's shape

    def _is_long(self, demand: Demand) -> bool:
        if demand.layers_done:
            return True
        is_slow = demand.rows * self._layers * self._row_seconds > _LONG_SECONDS
        return self._layers > 1 and demand.rows >= _MANY_ROWS and is_slow
