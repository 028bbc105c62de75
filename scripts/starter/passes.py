"""Lays out, side by side, the passes that the server would run for one lesson.

The first is a block's full pass: the known text, the block and the short tail, attending both ways.
Each later one is a cached step: the newly settled tokens and a few masks, against the K/V that
earlier passes left. So one long prompt pays for many steps.
"""

from dataclasses import dataclass

import torch
from torch.nn import functional as F

from denoised.fetch import smol
from scripts.starter.lessons import BLOCK, TAIL
from scripts.starter.network import rotation

_MOST_SETTLED = 64
# How many tokens a step settles, and how many masks it feeds: each from least to most.
_PACE = {"answer": ((1, 4), (2, 4)), "hole": ((1, 4), (2, 7)), "drill": ((1, 5), (4, 7))}


@dataclass(frozen=True)
class Slot:
    """A masked position, and the row that predicts it."""

    row: int
    position: int
    distance: int  # 1 right after a known token


@dataclass(frozen=True)
class Step:
    known: dict[int, int]  # position to key, of all that it sees
    slots: list[Slot]


class Passes:
    def __init__(self, lesson, rng):
        self.lesson, self.tokens, self.positions, self.steps = lesson, [], [], []
        self._keys, self._sights, self._kept = [], [], {}
        self._run = 0
        masked = range(lesson.start, min(lesson.start + BLOCK + TAIL, lesson.end))
        after = range(lesson.end, len(lesson.tokens))
        known = self._add({}, [*range(masked.stop), *after], masked, BLOCK + 2)
        settles, feeds = _PACE[lesson.kind]
        front, stop = lesson.start, min(lesson.last, lesson.start + _MOST_SETTLED)
        while front < stop:
            was, front = front, min(front + rng.randint(*settles), stop)
            masks = range(front, min(front + rng.randint(*feeds), lesson.end))
            self._lengthen_tail(known, min(masks.stop + TAIL, lesson.end), masked)
            known = self._add(known, range(was, masks.stop), masks, BLOCK)

    def follow(self, step, settled):
        """Adds the step that comes after `step`, had it settled these positions."""
        span = range(step.slots[0].position - 1, step.slots[-1].position + 1)
        self._add(step.known, span, set(span[1:]) - set(settled), BLOCK)

    def take_rows(self):
        """The tokens not yet run, and how they attend."""
        first, self._run = self._run, len(self.tokens)
        if first == self._run:
            return [], None
        sees = torch.zeros(self._run - first, len(self._keys), dtype=torch.bool)
        for rows, keys in self._sights:
            if rows.start >= first:
                sees[rows.start - first : rows.stop - first, keys] = True
        key_rows, key_positions = torch.tensor(self._keys).T
        turn_q, turn_k = rotation(torch.tensor(self.positions[first:])), rotation(key_positions)

        def attend(layer, q, k, v):
            pair = torch.cat([k, v], 1)
            self._kept[layer] = torch.cat([self._kept[layer], pair]) if first else pair
            k, v = self._kept[layer].index_select(0, key_rows).chunk(2, 1)
            q, k, v = (x.transpose(0, 1)[None] for x in (turn_q(q), turn_k(k), v))
            return F.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True)[0].transpose(0, 1)

        return self.tokens[first:], attend

    def _add(self, known, positions, masked, most_slots):
        known, first, slots, distance = dict(known), len(self.tokens), [], 0
        for row, position in enumerate(positions, first):
            known[position] = len(self._keys)
            self._keys.append((row, position))
            self.tokens.append(smol.MASK if position in masked else self.lesson.tokens[position])
            self.positions.append(position)
            distance = distance + 1 if position in masked else 0
            ahead = position + 1
            if ahead in masked or (distance and ahead == positions[-1] + 1 < self.lesson.end):
                slots.append(Slot(row, ahead, distance + 1))
        self._sights.append((range(first, len(self.tokens)), list(known.values())))
        self.steps.append(Step(dict(known), slots[:most_slots]))
        return known

    def _lengthen_tail(self, known, stop, first_masks):
        """Far masks are much alike, so the first pass's last ones stand in for later ones."""
        for position in range(first_masks.stop, stop):
            if position not in known:
                known[position] = len(self._keys)
                self._keys.append((first_masks[-1 - position % BLOCK], position))
