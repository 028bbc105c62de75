"""What is recorded of one request. A trace steers nothing, and holds none of the user's text."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from denoised.admission.sizing import Size
from denoised.admission.tickets import Ticket
from denoised.decoding.parameters import Parameters
from denoised.host.footprint import Bytes
from denoised.steps.stats import StepStats


@dataclass(frozen=True)
class Key:
    name: str  # its label or fingerprint, for audit records
    digest: str = field(repr=False)  # keys the prompt cache, as two keys can share a label


@dataclass(frozen=True, kw_only=True)
class Caller:
    x_request_id: str
    user_agent: str = ""
    retry_count: int = 0
    key: Key | None = None


@dataclass(frozen=True, kw_only=True)
class Asked:
    """What a request asked for, once it has the server's defaults."""

    max_tokens: int | None
    parameters: Parameters
    temperature: float | None  # the request's own, even if its model has no use for one
    stream: bool
    size_fields: Mapping[str, int]  # which its records repeat
    choices: int  # for each prompt
    preset: str | None


@dataclass(frozen=True, kw_only=True)
class Moment:
    """The gate and the readings when a request was admitted."""

    at: float
    running: int
    waiting: int
    reserved: int
    waiting_bytes: int
    host_free: int
    gpu_free: int


@dataclass(kw_only=True)
class ChoiceTrace:
    size: Size
    ticket: Ticket
    stats: StepStats = field(default_factory=StepStats)
    max_tokens: int = 0  # 0 for a request that only reads its prompt
    slot: int | None = None  # of its warm context, as the engine reports it
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    prediction_tokens: int = 0  # that the request gave
    raw_chars: int = 0
    clean_chars: int = 0
    parsing_seconds: float = 0.0
    finish_reason: str | None = None
    context_tokens: int = 0  # of its last fresh context, or what one would have had
    growths: int = 0  # moves to a larger context
    pauses: int = 0  # for lack of memory
    paused_seconds: float = 0.0
    first_cost: Bytes | None = None
    started_warm: bool = False

    @property
    def cost(self) -> Bytes:
        """What it was admitted with, or else the least that it waits for."""
        if self.first_cost is not None:
            return self.first_cost
        return self.ticket.cost if self.ticket.holds_context else self.ticket.need.least

    def admit(self, *, cost: Bytes, pooled: bool) -> None:
        self.first_cost = cost
        self.started_warm = pooled


@dataclass(kw_only=True)
class Trace:
    id: int
    endpoint: str
    caller: Caller
    arrived_at: float = field(default_factory=time.monotonic)
    asked: Asked | None = None
    seed: int = 0
    prompt_tokens: int = 0  # each prompt counts once, however many choices it has
    tokenising_seconds: float = 0.0
    choices: list[ChoiceTrace] = field(default_factory=list)
    queued_at: float | None = None
    admission: Moment | None = None
    first_text_at: float | None = None
    closed_at: float | None = None
    error: str = ""
    counted_tokens: int = 0  # of its output, in the metrics

    @property
    def seconds(self) -> float:
        return (self.closed_at or time.monotonic()) - self.arrived_at

    @property
    def queue_seconds(self) -> float:
        if self.queued_at is None:
            return 0.0
        if self.admission:
            return self.admission.at - self.queued_at
        return (self.closed_at or time.monotonic()) - self.queued_at

    @property
    def generation_seconds(self) -> float:
        return self.arrived_at + self.seconds - self.admission.at if self.admission else 0.0

    @property
    def first_text_seconds(self) -> float | None:
        return self.first_text_at and self.first_text_at - self.arrived_at

    @property
    def cached_tokens(self) -> int:
        """Counts each prompt once, by its first choice."""
        firsts = self.choices[:: self.asked.choices] if self.asked else []
        return sum(choice.cached_tokens for choice in firsts)

    @property
    def output_tokens(self) -> int:
        return sum(choice.output_tokens for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def stats(self) -> StepStats:
        return sum((choice.stats for choice in self.choices), StepStats())
