"""How a masked reply is cut into blocks, and how many slots each step must commit."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from denoised.decoding.masked.params import MaskedParams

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
