"""Which rows of a block a cached step recomputes."""

from dataclasses import replace

from denoised.decoding.masked.params import MaskedParams
from denoised.footprint import rounded_up
from denoised.steps import Ints

CROWD = 4  # this many requests at once count as load
_NARROWEST = 2


def for_batch_size(params: MaskedParams, batch_size: int) -> MaskedParams:
    return replace(params, **params.when_crowded) if batch_size >= CROWD else params


def window(
    params: MaskedParams, block: range, readers: Ints, stale: Ints, least: int, batch_size: int
) -> range:
    """All are positions. `readers` predict the block's masks, and `stale` were just committed.

    It covers what is stale, and looks further ahead the more the last step settled. Its width is
    a multiple of the window length, so that few graphs serve all steps.
    """
    share = max(params.cheap_rows // batch_size, _NARROWEST)
    if not params.window_length and share >= len(block):
        return block
    unit = params.window_length or 1 << (share.bit_length() - 1)
    start = min([int(readers[0]), *stale[:1].tolist()])

    def width(masks: int) -> int:
        last = max([int(readers[:masks][-1]), *stale[-1:].tolist()])
        return rounded_up(last + 1 - start, unit)

    rows = max(width(least), min(width(len(stale) + 1), share // unit * unit))
    stop = min(start + rows, block.stop)
    return range(max(stop - rows, block.start), stop)
