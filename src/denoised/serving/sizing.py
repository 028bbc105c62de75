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


def size_request(prompt: int, limit: int | None, longest: int, pool_tokens: int) -> Size:
    if prompt >= longest:
        raise ContextLengthExceeded(
            f"context_length_exceeded: this model's maximum context length is {longest} tokens, "
            f"and the prompt takes {prompt} or more, which leaves no room for a reply",
            numbers={"needed_tokens": prompt + 1, "context_tokens": longest},
        )
    max_tokens = min(limit or DEFAULT_MAX_TOKENS, longest - prompt)
    needed = prompt + max_tokens
    return Size(max_tokens, needed, needed, pooled=needed <= pool_tokens)
