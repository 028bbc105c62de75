"""The facts about one request, gathered along its way. None of them is the user's text."""

import time
from dataclasses import dataclass, field

from denoised.admission.gate import Ticket
from denoised.decoding.method import AuditFacts, Method
from denoised.serving.events import Usage
from denoised.serving.request import Allocation
from denoised.serving.sizing import Size
from denoised.steps import StepStats


@dataclass(frozen=True)
class Key:
    name: str  # its label or fingerprint, for audit records
    digest: str = field(repr=False)  # owns its part of the prompt cache, as labels can be shared


@dataclass(frozen=True)
class Caller:
    x_request_id: str
    user_agent: str = ""
    retry_count: int = 0
    key: Key | None = None


@dataclass(frozen=True)
class Asked:
    max_tokens: int
    temperature: float
    stream: bool
    allocation: Allocation


@dataclass(frozen=True)
class Moment:
    """The gate and the readings when a request was admitted."""

    at: float
    running: int
    waiting: int
    reserved: int
    waiting_bytes: int
    host_free: int
    gpu_free: int


@dataclass
class ChoiceTrace:
    size: Size
    ticket: Ticket
    stats: StepStats = field(default_factory=StepStats)
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    raw_chars: int = 0
    clean_chars: int = 0
    parsing_seconds: float = 0.0
    finish_reason: str | None = None


@dataclass
class Trace:
    id: int
    endpoint: str
    caller: Caller
    arrived_at: float = field(default_factory=time.monotonic)
    asked: Asked | None = None
    method: Method | None = None
    seed: int = 0
    prompt_tokens: int = 0  # each prompt counts once, however many choices it has
    tokenising_seconds: float = 0.0
    choices_a_prompt: int = 1
    choices: list[ChoiceTrace] = field(default_factory=list)
    queued_at: float | None = None
    admission: Moment | None = None
    first_text_at: float | None = None
    closed_at: float | None = None

    @property
    def seconds(self) -> float:
        return (self.closed_at or time.monotonic()) - self.arrived_at

    @property
    def queue_seconds(self) -> float:
        end = self.admission.at if self.admission else self.closed_at or time.monotonic()
        return end - (self.queued_at or end)

    @property
    def generation_seconds(self) -> float:
        return self.arrived_at + self.seconds - self.admission.at if self.admission else 0.0

    @property
    def first_text_seconds(self) -> float | None:
        return self.first_text_at and self.first_text_at - self.arrived_at

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self.choices[:: self.choices_a_prompt])

    @property
    def output_tokens(self) -> int:
        return sum(choice.output_tokens for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def usage(self) -> Usage:
        tokens = self.prompt_tokens, self.cached_tokens, self.output_tokens, self.reasoning_tokens
        return Usage(*tokens, self.stats.steps)

    @property
    def facts(self) -> AuditFacts:
        return self.method.audit_facts() if self.method else AuditFacts()

    @property
    def blocks_requested(self) -> int:
        limit = self.choices[0].size.max_tokens
        return -(-limit // (self.facts.canvas_length or limit))

    @property
    def canvas_tokens(self) -> int:
        """Slots that were denoised, padding included."""
        canvas = self.facts.canvas_length
        return sum(c.stats.blocks * canvas or c.size.max_tokens for c in self.choices)

    @property
    def stats(self) -> StepStats:
        return sum((choice.stats for choice in self.choices), StepStats())
