"""A batch for training: blocks of masks, set at random places in the base model's replies."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from denoised.fetch import smol
from denoised.steps.arrays import rounded_up
from recipes.starter.network import Attend, rotation
from recipes.starter.teacher import Reply

ROWS = 16  # for each reply
# The lengths of the drafts that share those rows. Little of a long draft survives in open text.
DRAFTS = {
    "open": [(1, 1, 2, 3, 3, 3, 3), (1, 2, 3, 3, 7)],
    "drill": [(2, 7, 7), (2, 7, 7), (1, 15)],
}
_HOLE_SHARE = 0.1


@dataclass(frozen=True)
class Row:
    """As in the base model, a row predicts the token after its own."""

    token: int
    position: int
    block: int  # rows see each other within a block
    prefix: int  # and see this many of the base model's keys
    distance: int  # from the nearest known token before the one that it predicts; 0 has no loss


def _draft(rng: random.Random, reply: Reply, block: int, length: int) -> list[Row]:
    """The masks after a token. That token's own row is the base model's, and needs no training."""
    end = len(reply["tokens"]) - 1
    start = rng.randrange(end - len(reply["hidden"]) + 2, end)
    places = range(start, start + length)
    return [Row(smol.MASK, at, block, start, (at - start + 1) * (at < end)) for at in places]


def _hole(rng: random.Random, reply: Reply) -> list[Row]:
    """A block of text with a hole in its middle, as infill gives it, and partly filled."""
    tokens, end = reply["tokens"], len(reply["tokens"]) - 1
    start = rng.randrange(end - len(reply["hidden"]) + 1, end - ROWS + 2)
    masked = {at for at in range(start + 1, start + rng.randint(2, ROWS - 3)) if rng.random() < 0.8}
    rows, distance = [], 0
    for at in range(start, start + ROWS):
        distance = distance + 1 if at + 1 in masked else 0
        rows.append(Row(smol.MASK if at in masked else tokens[at], at, 0, start, distance))
    return rows


class Lesson:
    def __init__(self, rng: random.Random, replies: list[tuple[str, Reply]]) -> None:
        self.kinds, rows, self._replies = list[str](), list[Row](), [each for _, each in replies]
        for kind, reply in replies:
            if rng.random() < _HOLE_SHARE and len(reply["hidden"]) > ROWS:
                kind, own = "hole", _hole(rng, reply)
            else:
                drafts = enumerate(rng.choice(DRAFTS[kind]))
                own = [row for block, length in drafts for row in _draft(rng, reply, block, length)]
            self.kinds += [kind] * ROWS
            rows += own
        columns = zip(*(vars(row).values() for row in rows), strict=True)
        self.tokens, self._positions, self._blocks, self._prefixes, self.distances = map(
            torch.tensor, columns
        )
        targets = [self._target(self._replies[at // ROWS], row) for at, row in enumerate(rows)]
        self.wanted = torch.tensor([token for token, _ in targets])
        self.context = torch.tensor([token for each in self._replies for token in each["tokens"]])
        self.teacher = torch.stack([hidden for _, hidden in targets])

    @staticmethod
    def _target(reply: Reply, row: Row) -> tuple[int, Tensor]:
        from_end = min(row.position + 1 - len(reply["tokens"]), -1)
        return reply["tokens"][from_end], reply["hidden"][from_end]

    def attention(self) -> Attend:
        count, turn = len(self._replies), rotation(self._positions)
        prefixes, blocks = self._prefixes.view(count, ROWS, 1), self._blocks.view(count, ROWS, 1)
        longest = rounded_up(int(prefixes.max()), 32)  # each new shape costs a kernel
        shape = smol.LAYERS, 2, count, smol.KV_HEADS, longest, smol.HEAD_SIZE
        cache = torch.zeros(shape, dtype=torch.bfloat16)
        for index, (reply, length) in enumerate(
            zip(self._replies, prefixes.amax((1, 2)), strict=True)
        ):
            cache[:, :, index, :, :length] = reply["cache"][:, :, :, :length]
        sees = torch.cat([torch.arange(longest) < prefixes, blocks == blocks.mT], 2)
        # Heads that share keys stand in for rows, so each key is read once.
        sees = sees.repeat(1, smol.HEADS // smol.KV_HEADS, 1)[:, None]
        mask = torch.zeros(sees.shape, dtype=torch.bfloat16).masked_fill_(~sees, -torch.inf)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (x.unflatten(0, (count, ROWS)).transpose(1, 2) for x in (turn(q), turn(k), v))
            # Written out, the backward pass needs no gradient for the base model's keys.
            (keys, values), size = cache[layer], smol.HEAD_SIZE
            grouped = q.reshape(count, smol.KV_HEADS, -1, size) * size**-0.5
            weights = (torch.cat([grouped @ keys.mT, grouped @ k.mT], 3) + mask).softmax(3)
            earlier, own = weights.split([longest, ROWS], 3)
            mixed = earlier @ values + own @ v
            return mixed.reshape(q.shape).transpose(1, 2).flatten(0, 1)

        return attend
