"""Contexts, memory and the queue. MB means 2^20 bytes."""

from typing import Annotated, Literal

from pydantic import Field

from denoised.decoding.parameters import MOST_TOKENS
from denoised.settings.option import Also, Options

LONGEST_CONTEXT = 1 << 24
USUAL_POOL_SIZE = 4
LARGEST_POOL = 256
_USUAL_CHUNK = 512
_LARGEST_CHUNK = 4096

Length = Annotated[int, Field(ge=0, le=LONGEST_CONTEXT)]
Amount = Annotated[int, Field(ge=0, le=1 << 40)]


class ContextOptions(Options):
    """Contexts"""

    n_ctx: Annotated[Length, Also(flags="-c --ctx-size")] = 0
    """The context size of each request, in tokens, which limits its prompt plus its reply. With 0,
    a context grows with its reply, up to the model's own length."""
    processing_tokens: Annotated[Length, Also(flags="--allocated-tokens --alloc-tokens")] = 0
    """Sets the context size as `--n-ctx` does. If both are given, `--n-ctx` wins."""
    ctx_headroom_tokens: Annotated[int, Also(flags="--ctx-headroom"), Field(le=MOST_TOKENS)] = 2048
    """Canvas and block models: a context that is allocated for one request, outside the pool,
    starts with room for this many tokens of its reply. It grows if the reply is longer."""
    n_batch: Annotated[Length, Also(flags="-b --batch-size")] = 0
    """The logical batch size, in tokens. It is an upper bound on `--n-ubatch`. 0 sets no bound."""
    n_ubatch: Annotated[Length, Also(flags="-ub --ubatch-size")] = 0
    """The physical batch size. Canvas and block models prefill this many tokens at a time, up to
    4096, and 0 means 512. The `llama` back end refuses a request that needs more tokens than
    this."""

    @property
    def context_length(self) -> int | None:
        """The context size that the flags name, if any does."""
        return self.n_ctx or self.processing_tokens or None

    @property
    def prefill_chunk(self) -> int:
        return min(self.n_ubatch or _USUAL_CHUNK, self.n_batch or _LARGEST_CHUNK, _LARGEST_CHUNK)


class PoolOptions(Options):
    """The pool"""

    context_pool_size: Annotated[
        int | None, Also(flags="--ctx-pool-size"), Field(ge=0, le=LARGEST_POOL)
    ] = None
    """The number of warm contexts: contexts that are allocated at start-up and reused, one request
    at a time, like llama-server's slots. The default is `--max-concurrent` if that is set, or else
    4, and fewer if memory is short."""
    context_pool_n_ctx: Annotated[Length, Also(flags="--ctx-pool-n-ctx")] = 0
    """The size of each warm context, in tokens. 0 uses `--n-ctx` if that is set, or else 2048 for a
    masked model and 8192 for any other."""
    context_pool_n_batch: Annotated[Length, Also(flags="--ctx-pool-n-batch")] = 0
    """Affects only memory accounting: with `--bytes-per-token`, each warm context is counted as at
    least this many tokens. A warm context has no batch size of its own."""
    context_pool_n_ubatch: Annotated[Length, Also(flags="--ctx-pool-n-ubatch")] = 0
    """Has the same effect as `--context-pool-n-batch`."""
    context_pool_strict: bool = False
    """Never allocate a context outside the pool. A request waits for a warm context, its reply ends
    where that context does, and a prompt that is too long for one is refused."""
    context_pool_clear: bool = True
    """Zero a context's KV cache between requests. A context that holds a cached prompt is zeroed
    only before an unrelated request gets it. Even when this is off, no request can see another's
    tokens."""

    @property
    def pool_charged_tokens(self) -> int:
        """The fewest tokens that a manual cost per token counts for each warm context."""
        return max(self.context_pool_n_batch, self.context_pool_n_ubatch)


class MemoryOptions(Options):
    """Memory"""

    memory_limit_mb: Annotated[Amount, Also(flags="--mem-limit-mb")] = 0
    """The most memory that the server may reserve on the model's GPU, or on the host if it uses no
    GPU. 0 allows all that the device or cgroup has."""
    memory_safety_margin_mb: Annotated[Amount, Also(flags="--mem-safety-margin-mb")] = 512
    """The memory to keep free on each device."""
    cache_ram: Annotated[int, Also(flags="-cram"), Field(ge=-1, le=1 << 40)] = 8192
    """Canvas and block models: the most host memory, in MB, for the prompt cache. 0 turns it off,
    and -1 lets it use all the memory that requests leave free."""
    model_memory_mb: Amount = 0
    """Reserve this much memory for the model, instead of the computed size. 0 uses the computed
    size."""
    bytes_per_token: Amount = 0
    """Reserve this many bytes for each token of a context, instead of the computed size. 0 uses the
    computed size."""
    token_memory_kb: Amount = 0
    """The same as `--bytes-per-token`, but in KiB."""
    request_base_memory_mb: Amount = 0
    """Reserve this much extra memory for each request and each warm context."""
    gpu_memory_policy: Literal["largest", "sum"] = "largest"
    """With several GPUs, whether `--memory-limit-mb`, the reservation options and the totals in
    `/memory` refer to the largest GPU in use or to the sum of all in use."""
    gpu_memory_guard: bool = True
    """Before admitting a request, also check how much memory is actually free, on the GPUs and the
    host. When off, the server relies only on its own count of reserved memory."""
    post_context_memory_check: bool = True
    """After allocating a new context for a request, release it again if a GPU is left with less
    than half of `--memory-safety-margin-mb` free."""


class QueueOptions(Options):
    """The queue"""

    max_concurrent: Annotated[
        int,
        Also(flags="-np --parallel --max-concurrent-requests"),
        Field(ge=-1),
    ] = 0
    """The most requests that run at once. With 0, only memory limits them."""
    queue_timeout_ms: Amount = 0
    """Return HTTP 503 for a request that has not started this many milliseconds after it arrived. 0
    waits for ever."""
    free_memory_timeout: Annotated[float, Field(ge=0, le=1e6)] = 30
    """Return HTTP 503 for a request that has waited this many seconds for memory that other
    programs are using. Later requests may overtake it meanwhile. A reply that has begun ends
    with the reason `length` instead. 0 waits for ever."""
    request_timeout: Annotated[float, Field(ge=0, le=1e9)] = 0
    """End a request with HTTP 504 if it has not finished this many seconds after it arrived. 0
    means no limit. A request's own `request_timeout` can only be shorter."""
    max_queue_requests: Amount = 128
    """The most requests that may wait in the queue. Further ones get HTTP 429. A request with
    several choices (`n`) counts as one. 0 means no limit."""
    max_queue_memory_mb: Amount = 0
    """The most memory that the waiting requests may need in total. Further requests that would have
    to wait get HTTP 429. 0 means no limit."""
    fifo_queue: bool = True
    """Start requests in the order of their arrival, except for one that cannot delay those before
    it. When off, a waiting request can also be delayed by at most 8 later ones."""
    cont_batching: Annotated[bool, Also(flags="-cb", off="-nocb")] = True
    """Continuous batching: running requests are batched together in each step. When off, they take
    turns, one step each."""
    serialize_generation: Annotated[bool, Also(off="--parallel-generation")] = False
    """Run one request at a time."""
    serialize_context_creation: bool = True
    """Has no effect, and is accepted for compatibility: the engine always creates one context at a
    time."""
