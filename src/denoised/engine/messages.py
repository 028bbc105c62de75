"""All that passes between the HTTP process and the engine's."""

from dataclasses import astuple, dataclass, field

from denoised.decoding.reply import Draft, FinishReason, TokenLogprobs
from denoised.decoding.task import Task
from denoised.errors import DenoisedError, RequestError
from denoised.footprint import Bytes, Footprint, GpuReading
from denoised.grammar.matchers import Matchers


@dataclass(frozen=True)
class Load:
    pool_size: int
    pool_tokens: int
    clear: bool = True
    least_free: int = 0  # on each GPU, after a fresh context is made
    batching: bool = True
    matchers: Matchers | None = None


@dataclass(frozen=True)
class Start:
    job: int
    task: Task
    slot: int | None  # of the pool; None is a fresh context
    context_tokens: int
    needed_tokens: int
    cache_room: int = 0  # what the prompt cache may hold from now on, in bytes


@dataclass(frozen=True)
class Cancel:
    job: int


@dataclass(frozen=True)
class Planned:
    """The first message of an engine: its sizes, before it allocates anything."""

    backend: str
    footprint: Footprint
    gpus: list[GpuReading]
    gpu_layers: dict[str, int]
    threads: int

    @property
    def offloaded_layers(self) -> int:
        return sum(self.gpu_layers.values())


@dataclass(frozen=True)
class Ready:
    unreported: Bytes  # what the devices' libraries took beyond the footprint


@dataclass(frozen=True)
class Refused:
    error: DenoisedError


@dataclass
class StepStats:
    steps: int = 0
    blocks: int = 0
    retries: int = 0
    batch_sizes: int = 0  # summed over the steps
    context_seconds: float = 0.0
    prefill_seconds: float = 0.0
    denoising_seconds: float = 0.0

    @property
    def batch_size(self) -> float:
        return self.batch_sizes / max(self.steps, 1)

    def __add__(self, other: "StepStats") -> "StepStats":
        return StepStats(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Progress:
    """Sent when a job has its context, and after each of its steps."""

    job: int
    stats: StepStats
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish: FinishReason | None = None
    cached_tokens: int = 0  # in the first message only
    draft: Draft | None = None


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
class Logged:
    level: str
    text: str


ToEngine = Load | Start | Cancel
FromEngine = Planned | Ready | Refused | Progress | Failed | Measured | Logged
