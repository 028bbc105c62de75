"""All that passes between the HTTP process and the engine's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from denoised.decoding.reply import FinishReason, OptionScores, Preview, ScoredToken, TokenLogprobs
from denoised.decoding.task import Task
from denoised.engine.decoders import Decoders, ThinkingBudget
from denoised.errors import DenoisedError, OutOfMemory, RequestError
from denoised.host.footprint import Bytes, Footprint, GpuReading
from denoised.steps.arrays import Ints
from denoised.steps.stats import StepStats


@dataclass(frozen=True, kw_only=True)
class Load:
    """Tells a new engine what to allocate, once the budget is known."""

    decoders: Decoders
    pool_size: int
    pool_tokens: int
    clear: bool = True
    least_free: int = 0  # on each GPU, after a fresh context is made
    batching: bool = True
    cache_events: bool = False


@dataclass(frozen=True, kw_only=True)
class Grant:
    """The context that the gate has reserved for a job."""

    warm: bool  # it is a context of the pool, and not a fresh one
    context_tokens: int  # of a fresh one
    needed_tokens: int  # that the job's steps may reach
    may_copy: bool = False  # the job's old context may live until the new one has its K/V
    cache_room: int = 0  # what the prompt cache may hold from now on, in bytes
    serial: int = 0  # among the job's grants


@dataclass(frozen=True, kw_only=True)
class Start:
    job: int
    task: Task[Any]
    grant: Grant
    thinking: ThinkingBudget | None = None


@dataclass(frozen=True)
class Resume:
    """Gives a job a larger context, or a new one after it was evicted."""

    job: int
    grant: Grant


@dataclass(frozen=True)
class Evict:
    """Frees a job's context. The job waits for `Resume`, and then computes its K/V again."""

    job: int


@dataclass(frozen=True)
class Truncate:
    """Ends a job's reply where it stands. A job that has written nothing fails with the error."""

    job: int
    error: OutOfMemory


@dataclass(frozen=True)
class Cancel:
    job: int


@dataclass(frozen=True, kw_only=True)
class Planned:
    """The first message of an engine: its sizes, before it allocates anything."""

    backend: str
    footprint: Footprint
    gpus: list[GpuReading]
    gpu_layers: dict[str, int]
    host_expert_layers: int
    may_upload: bool
    placement: str  # all of that in words
    threads: int
    kernels: str

    @property
    def offloaded_layers(self) -> int:
        return sum(self.gpu_layers.values())


@dataclass(frozen=True)
class Ready:
    unreported: Bytes  # what the devices' libraries took beyond the footprint


@dataclass(frozen=True)
class Refused:
    error: DenoisedError


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Sent when a job has its context, and after each of its steps."""

    job: int
    grant: int  # the serial number of the last one that the engine has carried out
    stats: StepStats
    tokens: list[ScoredToken]
    finish: FinishReason | None = None
    cached_tokens: int = 0  # in the first message only
    slot: int | None = None  # of its warm context in the pool; in the first message only
    unread_tokens: int = 0  # of the prompt, which are still to be prefilled
    preview: Preview | None = None
    scores: Sequence[TokenLogprobs | OptionScores] = ()
    end: ScoredToken | None = None  # the token that ended the reply


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """A job cannot go on without another grant."""

    job: int
    grant: int
    tokens: int = 0  # that its next step reaches
    has_cache: bool = False  # its context has K/V that the next one would get a copy of
    refusal: OutOfMemory | None = None  # a device refused the grant, and the job has no context


@dataclass(frozen=True)
class Failed:
    job: int
    error: RequestError


@dataclass(frozen=True)
class Measured:
    gpus: list[GpuReading]
    idle: bool
    cache_bytes: int


@dataclass(frozen=True)
class StoredBlocks:
    names: list[bytes]
    parent: bytes | None
    tokens: Ints


@dataclass(frozen=True)
class CacheChanged:
    stored: Sequence[StoredBlocks] = ()
    removed: Sequence[bytes] = ()
    cleared: bool = False


@dataclass(frozen=True)
class Logged:
    level: str
    text: str


ToJob = Start | Resume | Evict | Truncate | Cancel
ToEngine = Load | ToJob
FromEngine = (
    Planned | Ready | Refused | Progress | Wanted | Failed | Measured | CacheChanged | Logged
)
