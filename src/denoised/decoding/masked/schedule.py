"""The schedule of a masked reply: its blocks, and what each step commits and recomputes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from denoised.decoding.masked.parameters import MaskedParameters
from denoised.steps.arrays import Ints, divided_up, rounded_down, rounded_up

_DREAM_LAST_TIME = 1e-3


@dataclass(frozen=True, kw_only=True)
class Block:
    start: int
    end: int
    steps: int
    round_end: int  # the reply seems to end there, unless the tail is short


def blocks(parameters: MaskedParameters, max_tokens: int, round_length: int) -> Iterator[Block]:
    """Cuts a reply into rounds and those into blocks, which share a round's steps by length."""
    length = parameters.block_length_for(round_length)
    round_steps = parameters.diffusion_steps or round_length
    for round_start in range(0, max_tokens, round_length):
        round_end = min(round_start + round_length, max_tokens)
        steps_given = 0
        for start in range(round_start, round_end, length):
            end = min(start + length, round_end)
            steps = max(round_steps * (end - round_start) // round_length - steps_given, 1)
            steps_given += steps
            yield Block(start=start, end=end, steps=steps, round_end=round_end)


def quota(
    parameters: MaskedParameters, block: Block, step: int, masks: int, rng: np.random.Generator
) -> int:
    """Returns how many of a block's remaining masks this step commits at least."""
    if step >= block.steps - 1:
        return masks
    if parameters.schedule == "even":
        return divided_up(masks, block.steps - step)
    share = 1 - _dream_time(step + 1, block.steps) / _dream_time(step, block.steps)
    if parameters.ranking == "origin":
        return int(rng.binomial(masks, share))
    return int(masks * share)


def _dream_time(step: int, steps: int) -> float:
    return 1 - (1 - _DREAM_LAST_TIME) * step / steps


def recomputed(
    parameters: MaskedParameters, block: range, predicting: Ints, stale: Ints, least: int
) -> range:
    """Returns the positions that a step on the KV cache recomputes. See `--window-length`.

    The rows at `predicting` predict the block's masks, and those at `stale` were just committed.
    The range covers the stale rows and the first `least` masks, and it grows with the number of
    stale rows. Its length is a multiple of one unit, so that a few graphs serve all steps.
    """
    if not parameters.window_length and parameters.cheap_rows >= len(block):
        return block
    unit = parameters.window_length or parameters.cheap_rows
    start = int(stale.min(initial=predicting[0]))

    def rows_to_cover(masks: int) -> int:
        last = int(stale.max(initial=predicting[:masks][-1]))
        return rounded_up(last + 1 - start, unit)

    hoped_for = min(rows_to_cover(len(stale) + 1), rounded_down(parameters.cheap_rows, unit))
    rows = max(rows_to_cover(least), hoped_for)
    stop = min(start + rows, block.stop)
    return range(max(stop - rows, block.start), stop)
