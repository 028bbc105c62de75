"""Chooses what runs next, so that the engine's time is shared by request.

Jobs fall into three tiers, from cheap to costly: replies, the replies of requests with many
choices, and prefills. A step of one tier takes along what fits of the cheaper ones. The cheaper
tiers then run without it until they have had as much time. Where a larger step costs no more, as on
a GPU, they need none of that.

A masked model's full pass cannot be split into chunks of rows, so a long one is cut between its
layers. Its parts count as a prefill, and so do those of encoding an image.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count

PART_SECONDS = 0.25
_LONG_SECONDS = 0.5  # a pass that should take longer than this is cut
_MANY_ROWS = 128  # with fewer, a pass is not cut, and a prefill counts as a reply's step


class Tier(IntEnum):
    REPLIES = 0
    MANY_CHOICES = 1
    PREFILLS = 2


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a job wants run next."""

    request: int
    rows: int
    is_prefill: bool = False
    layers_done: int = 0  # of a pass that is cut
    needs_image: bool = False  # which must be encoded first


@dataclass(frozen=True, kw_only=True)
class Step:
    jobs: list[int]
    rows: int
    tier: Tier  # the costliest of its jobs
    tiers: frozenset[Tier]  # of all its jobs
    layers: range | None = None  # of a pass that is cut; None is all layers


@dataclass(kw_only=True)
class _Share:
    """The time of one tier and the cheaper ones, against that of the costlier tiers."""

    seconds_due: float = 0.0  # for which they may run alone now
    step_seconds: float = 0.0  # of their last step alone, or 0 if other jobs had that
    jobs: frozenset[int] = field(default_factory=frozenset)


class Scheduler:
    def __init__(self, layers: int, has_room: Callable[[int, int], bool]) -> None:
        """`has_room` says whether a step can take that many segments and rows."""
        self._layers = layers
        self._has_room = has_room
        self._row_seconds = 1.0  # in one layer; until it is measured, we take it to be slow
        self._shares = {tier: _Share() for tier in Tier}
        self._turns = count(1)
        # The turn at which each job, and each request, last ran.
        self._job_ran: dict[int, int] = {}
        self._request_ran: dict[int, int] = {}

    def choose(self, demands: Mapping[int, Demand]) -> Step:
        tiers = self._tiers(demands)
        for tier, share in self._shares.items():
            jobs = frozenset(job for job in demands if tiers[job] <= tier)
            if jobs != share.jobs:
                share.jobs = jobs
                share.step_seconds = 0.0
        present = sorted(set(tiers.values()))
        tier = next((low for low in present if self._shares[low].seconds_due > 0), present[-1])
        waiting = self._in_turn({job: demands[job] for job in demands if tiers[job] <= tier})
        first = next(job for job in waiting if tiers[job] == tier)
        if demands[first].needs_image:
            step = Step(jobs=[first], rows=0, tier=tier, tiers=frozenset({tier}))
        elif self._is_long(demands[first]):
            step = self._part_of(first, demands[first])
        else:
            others = [job for job in waiting if job != first and not self._is_long(demands[job])]
            others.sort(key=tiers.__getitem__)
            step = self._batch_of([first, *others], demands, tiers)
        self._note_run(step, demands)
        return step

    def record(self, step: Step, seconds: float) -> None:
        own = self._shares[step.tier]
        own.step_seconds = seconds
        # A tier that runs because it is alone is owed nothing, and runs up no debt.
        own.seconds_due = own.seconds_due - seconds if own.seconds_due > 0 else 0.0
        for tier in Tier:
            if tier >= step.tier:
                break
            share = self._shares[tier]
            due = seconds
            if any(rider <= tier for rider in step.tiers):
                # A step of their own is a part of this one, and so not the costlier tier's time.
                due = max(seconds - 2 * share.step_seconds, 0)
            share.seconds_due = min(share.seconds_due, 0) + due
        if step.rows >= _MANY_ROWS:
            layers = len(step.layers) if step.layers else self._layers
            self._row_seconds = seconds / step.rows / layers

    def _tiers(self, demands: Mapping[int, Demand]) -> dict[int, Tier]:
        tiers = {}
        for job, demand in demands.items():
            is_chunk = demand.is_prefill and demand.rows >= _MANY_ROWS
            if is_chunk or self._is_long(demand):
                tiers[job] = Tier.PREFILLS
        choices = Counter(demand.request for job, demand in demands.items() if job not in tiers)
        few = 2 * min(choices.values(), default=0)
        for job, demand in demands.items():
            if job not in tiers:
                tiers[job] = Tier.REPLIES if choices[demand.request] <= few else Tier.MANY_CHOICES
        return tiers

    def _in_turn(self, demands: Mapping[int, Demand]) -> list[int]:
        """Orders the jobs: one of each request, then another of each. Longer waits go first."""
        seen: Counter[int] = Counter()
        places = {}
        for job in sorted(demands, key=lambda job: self._job_ran.get(job, 0)):
            request = demands[job].request
            places[job] = seen[request], self._request_ran.get(request, 0)
            seen[request] += 1
        return sorted(places, key=places.__getitem__)

    def _note_run(self, step: Step, demands: Mapping[int, Demand]) -> None:
        requests = {demand.request for demand in demands.values()}
        self._job_ran = {job: self._job_ran.get(job, 0) for job in demands}
        self._request_ran = {request: self._request_ran.get(request, 0) for request in requests}
        for job in sorted(step.jobs, key=self._job_ran.__getitem__):
            turn = next(self._turns)
            self._job_ran[job] = turn
            self._request_ran[demands[job].request] = turn

    def _part_of(self, job: int, demand: Demand) -> Step:
        length = max(int(PART_SECONDS / (demand.rows * self._row_seconds)), 1)
        layers = range(demand.layers_done, min(demand.layers_done + length, self._layers))
        tier = Tier.PREFILLS
        return Step(jobs=[job], rows=demand.rows, tier=tier, tiers=frozenset({tier}), layers=layers)

    def _batch_of(
        self, jobs: list[int], demands: Mapping[int, Demand], tiers: Mapping[int, Tier]
    ) -> Step:
        chosen: list[int] = []
        rows = 0
        for job in jobs:
            if not chosen or self._has_room(len(chosen) + 1, rows + demands[job].rows):
                chosen.append(job)
                rows += demands[job].rows
        return Step(
            jobs=sorted(chosen),  # a steady order keeps the graph's shape
            rows=rows,
            tier=tiers[jobs[0]],
            tiers=frozenset(tiers[job] for job in chosen),
        )

    def _is_long(self, demand: Demand) -> bool:
        if demand.layers_done or demand.needs_image:
            return True
        is_slow = demand.rows * self._layers * self._row_seconds > _LONG_SECONDS
        return self._layers > 1 and demand.rows >= _MANY_ROWS and is_slow
