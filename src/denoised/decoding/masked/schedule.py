"""The schedule of a masked reply: its blocks, and what each step commits and recomputes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from denoised.decoding.masked.parameters import MaskedParams
from denoised.steps.arrays import Ints, rounded_up

_DREAM_LAST_TIME = 1e-3


@dataclass(frozen=True)
class Block:
    start: int
    end: int
    steps: int


def blocks(params: MaskedParams, slots: int) -> Iterator[Block]:
    fast = params.dual_cache or params.short_tail
    usual = params.fast_block_length if fast else params.reference_block_length
    steps = params.diffusion_steps or slots
    # Every block takes a step, so very few steps mean wider blocks.
    length = max(params.block_length or usual or slots, -(-slots // steps))
    spent = 0
    for start in range(0, slots, length):
        end = min(start + length, slots)
        share = max(steps * end // slots - spent, 1)
        spent += share
        yield Block(start, end, share)


def quota(params: MaskedParams, masks: int, step: int, steps: int, rng: np.random.Generator) -> int:
    """How many of a block's remaining masks this step commits at least."""
    if step == steps - 1:
        return masks
    if params.schedule == "even":
        return -(-masks // (steps - step))
    now, then = (1 - (1 - _DREAM_LAST_TIME) * i / steps for i in (step, step + 1))
    share = 1 - then / now
    if params.ranking == "origin":
        return int(rng.binomial(masks, share))
    return int(masks * share)


def recomputed(params: MaskedParams, block: range, readers: Ints, stale: Ints, least: int) -> range:
    """Returns the positions that a cached step recomputes: the window of `--window-length`.

    `readers` predict the block's masks, and `stale` were just committed. The window covers those,
    and grows with their number. It is a multiple of the window length, so that few graphs serve.
    """
    if not params.window_length and params.cheap_rows >= len(block):
        return block
    unit = params.window_length or params.cheap_rows
    start = min([int(readers[0]), *stale[:1].tolist()])

    def width(masks: int) -> int:
        last = max([int(readers[:masks][-1]), *stale[-1:].tolist()])
        return rounded_up(last + 1 - start, unit)

    rows = max(width(least), min(width(len(stale) + 1), params.cheap_rows // unit * unit))
    stop = min(start + rows, block.stop)
    return range(max(stop - rows, block.start), stop)
