"""The one prefill that all methods use: it stores the K/V of final tokens, a chunk at a time."""

from denoised.decoding.prompt import Prompt
from denoised.steps.arrays import rounded_down, rounded_up
from denoised.steps.segment import Attention, Segment, SegmentKind, Steps


def prefill(prompt: Prompt, start: int, rows: int, causal_block: int = 1) -> Steps:
    """Yields the tokens from `start` on, in chunks of up to `rows`.

    A chunk ends where a causal block does, and never inside a media span. So it is longer than
    `rows` if one block or one span is.
    """
    while start < len(prompt):
        end = _chunk_end(prompt, start, rows, causal_block)
        tokens = prompt.tokens[start:end]
        yield Segment(
            kind=SegmentKind.PREFILL,
            tokens=tokens,
            start=start,
            kv_length=end,
            attention=Attention.CAUSAL,
            causal_block=causal_block,
            outputs=tokens[:0],
        )
        start = end


def _chunk_end(prompt: Prompt, start: int, rows: int, causal_block: int) -> int:
    end = min(rounded_down(start + max(rows, causal_block), causal_block), len(prompt))
    earlier = end
    while span := prompt.span_across(earlier):
        earlier = rounded_down(span.start, causal_block)
    if earlier > start:
        return earlier
    while end < len(prompt) and (span := prompt.span_across(end)):
        end = rounded_up(span.end, causal_block)
    return min(end, len(prompt))
