"""Chooses what runs next: a batch of whole segments, or a part of one long pass.

A masked model's full pass cannot be split into chunks of rows, so a long one is cut between its
layers. After each part, the other requests get as much time as that part took.
"""

from collections.abc import Callable, Mapping

_PART_SECONDS = 0.25
_LONG_SECONDS = 0.5  # a pass that should take longer than this is cut
_MANY_ROWS = 128  # with fewer, a pass is not cut, and its time says little about longer ones


class Schedule:
    def __init__(self, layers: int, has_room: Callable[[int, int], bool]) -> None:
        """`has_room` says whether a step can take that many segments and rows."""
        self._layers, self._has_room = layers, has_room
        self._seconds_a_row = 1.0  # in one layer; until it is measured, we take it to be slow
        self._owed = 0.0  # seconds that short segments may run before the next part
        self._order: list[int] = []  # those that have waited longest are first

    def choose(self, jobs: Mapping[int, tuple[int, int]]) -> tuple[list[int], range | None]:
        """Takes each job's rows and finished layers. Returns jobs, and the layers of a part."""
        waiting = [job for job in dict.fromkeys([*self._order, *jobs]) if job in jobs]
        long = [job for job in waiting if self._is_long(*jobs[job])]
        chosen, layers, total = list[int](), None, 0
        if long and (self._owed <= 0 or len(long) == len(jobs)):
            chosen, (rows, done) = long[:1], jobs[long[0]]
            count = max(int(_PART_SECONDS / (rows * self._seconds_a_row)), 1)
            layers = range(done, min(done + count, self._layers))
        else:
            for job in (job for job in waiting if job not in long):
                if not chosen or self._has_room(len(chosen) + 1, total + jobs[job][0]):
                    chosen.append(job)
                    total += jobs[job][0]
        self._order = [job for job in waiting if job not in chosen] + chosen
        return sorted(chosen), layers  # a steady order keeps the graph's shape

    def took(self, seconds: float, rows: int, layers: range | None) -> None:
        self._owed = seconds if layers else self._owed - seconds
        if rows >= _MANY_ROWS:
            self._seconds_a_row = seconds / rows / len(layers or range(self._layers))

    def _is_long(self, rows: int, done: int) -> bool:
        slow = rows * self._layers * self._seconds_a_row > _LONG_SECONDS
        return done > 0 or (self._layers > 1 and rows >= _MANY_ROWS and slow)
