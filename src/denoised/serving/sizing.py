"""How much a request may write, and the context that it gets."""

from dataclasses import dataclass

from denoised.errors import ContextLengthExceeded

DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True)
class Size:
    max_tokens: int
    needed: int
    n_ctx: int
    pooled: bool


def size_request(
    prompt: int, limit: int | None, canvas: int, longest: int, pool_tokens: int
) -> Size:
    """`canvas` is 0 for a masked model."""
    unit = canvas or 1
    if prompt + unit > longest:
        raise ContextLengthExceeded(
            f"context_length_exceeded: this model's maximum context length is {longest} tokens, "
            f"and the prompt takes {prompt} or more, which leaves no room for a reply",
            numbers={"needed_tokens": prompt + unit, "context_tokens": longest},
        )
    usual = max(pool_tokens - prompt, unit) // unit * unit if canvas else DEFAULT_MAX_TOKENS
    max_tokens = min(limit or usual, (longest - prompt) // unit * unit)
    needed = prompt + -(-max_tokens // unit) * unit
    return Size(max_tokens, needed, needed, pooled=needed <= pool_tokens)
