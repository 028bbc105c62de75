"""Contexts, memory and the queue. MB means 2^20 bytes."""

from typing import Annotated, Literal

from pydantic import Field

from denoised.settings.decoding import MOST_TOKENS
from denoised.settings.option import Also, Options

LONGEST_CONTEXT = 1 << 24
USUAL_POOL_SIZE, LARGEST_POOL = 4, 256

Length = Annotated[int, Field(ge=0, le=LONGEST_CONTEXT)]
Amount = Annotated[int, Field(ge=0, le=1 << 40)]


class ContextOptions(Options):
    """Contexts"""

    n_ctx: Annotated[Length, Also("-c --ctx-size", env="LLAMA_ARG_CTX_SIZE")] = 0
    """The context of each request, and so its longest length. 0 sizes each to its need."""
    processing_tokens: Annotated[Length, Also("--allocated-tokens --alloc-tokens")] = 0
    """The same, unless `--n-ctx` is given."""
    ctx_headroom_tokens: Annotated[int, Also("--ctx-headroom"), Field(le=MOST_TOKENS)] = 2048
    """Canvas and block models: a fresh context has at least this many tokens to spare."""
    n_batch: Annotated[Length, Also("-b --batch-size", env="LLAMA_ARG_BATCH")] = 0
    """An upper bound on the next option."""
    n_ubatch: Annotated[Length, Also("-ub --ubatch-size", env="LLAMA_ARG_UBATCH")] = 0
    """Canvas and block models prefill this many tokens at a time, up to 4096; 0 is 512. The
    `llama` back end refuses a request that is longer than this."""


class PoolOptions(Options):
    """The pool"""

    context_pool_size: Annotated[
        int | None, Also("--ctx-pool-size"), Field(ge=0, le=LARGEST_POOL)
    ] = None
    """Warm contexts. Unset is `--max-concurrent`, else 4, or as many as the budget allows."""
    context_pool_n_ctx: Annotated[Length, Also("--ctx-pool-n-ctx")] = 0
    """Their length. 0 is `--n-ctx`, else 2048 for a masked model and 8192 for any other."""
    context_pool_n_batch: Annotated[Length, Also("--ctx-pool-n-batch")] = 0
    """Counts only towards `--bytes-per-token`: a warm context has no batch size of its own."""
    context_pool_n_ubatch: Annotated[Length, Also("--ctx-pool-n-ubatch")] = 0
    """As `--context-pool-n-batch`."""
    context_pool_strict: bool = False
    """Refuse a request that no warm context can hold, rather than make it a fresh one."""
    context_pool_clear: bool = True
    """Zero a context between requests, or, if it keeps a prompt for the prompt cache, before an
    unrelated request gets it. Even when off, no request can see another's tokens."""


class MemoryOptions(Options):
    """Memory"""

    memory_limit_mb: Annotated[Amount, Also("--mem-limit-mb")] = 0
    """The budget on the model's GPU, else on the host. 0 is all that the device or cgroup has."""
    memory_safety_margin_mb: Annotated[Amount, Also("--mem-safety-margin-mb")] = 512
    """Kept free on each device."""
    cache_ram: Annotated[
        int, Also("-cram", env="LLAMA_ARG_CACHE_RAM"), Field(ge=-1, le=1 << 40)
    ] = 8192
    """Canvas and block models: the most host memory, in MB, for the prompt cache. 0 is off, and -1
    is all that requests leave."""
    model_memory_mb: Amount = 0
    """Reserve this much for the model. 0 computes it."""
    bytes_per_token: Amount = 0
    """Reserve this much for each token of a context. 0 computes it."""
    token_memory_kb: Amount = 0
    """The same, in KiB."""
    request_base_memory_mb: Amount = 0
    """Reserve this much more for each request and each warm context."""
    gpu_memory_policy: Literal["largest", "sum"] = "largest"
    """Whether these figures speak of the largest GPU in use, or of all in use together."""
    gpu_memory_guard: bool = True
    """Also check what is really free now, on GPUs and the host. Off trusts the accounting alone."""
    post_context_memory_check: bool = True
    """Give up a fresh context that leaves a GPU with less than half the margin."""


class QueueOptions(Options):
    """The queue"""

    max_concurrent: Annotated[
        int,
        Also("-np --parallel --max-concurrent-requests", env="LLAMA_ARG_N_PARALLEL"),
        Field(ge=-1),
    ] = 0
    """Requests that run at once. 0 leaves it to the pool and to memory."""
    queue_timeout_ms: Amount = 0
    """A request that is not admitted this long after it arrived gets a 503. 0 waits for ever."""
    free_memory_timeout: Annotated[float, Field(ge=0, le=1e6)] = 30
    """A request that other programs leave no memory for gets a 503 after this many seconds. Others
    pass it meanwhile. 0 waits for ever."""
    request_timeout: Annotated[float, Field(ge=0, le=1e9)] = 0
    """A request that has not finished this many seconds after it arrived ends with a 504. 0 is no
    limit. A request's own `request_timeout` can only be shorter."""
    max_queue_requests: Amount = 128
    """With this many waiting, the next to wait gets a 429. The choices of a request count as one.
    0 is no limit."""
    max_queue_memory_mb: Amount = 0
    """The same, for the summed costs of those waiting."""
    fifo_queue: bool = True
    """Nobody passes the head of the queue. When off, at most 8 requests may pass any one."""
    cont_batching: Annotated[bool, Also("-cb", off="-nocb", env="LLAMA_ARG_CONT_BATCHING")] = True
    """Running requests share each step. When off, they take turns at a step each."""
    serialize_generation: Annotated[bool, Also(off="--parallel-generation")] = False
    """Run one request at a time."""
    serialize_context_creation: bool = True
    """Accepted, and changes nothing: the engine makes one context at a time anyway."""
