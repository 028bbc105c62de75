"""The three kinds of work that the engine does for a request: generate, score and decide."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from denoised.decoding.forms import Form
from denoised.decoding.parameters import Parameters
from denoised.decoding.prefill import prefill
from denoised.decoding.prompt import Prompt
from denoised.decoding.reply import Reply
from denoised.steps.arrays import Ints
from denoised.steps.segment import Steps

P = TypeVar("P", bound=Parameters, covariant=True)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What decoding needs to know of the loaded model."""

    vocabulary_size: int
    end_tokens: frozenset[int]
    mask_token: int = -1  # no token has this id, as a canvas model has no mask
    shifted: bool = False  # row i - 1 predicts position i
    has_cache: bool = True
    step_rows: int = 0  # see `StepShape.step_rows`
    pad_token: int | None = None  # what a canvas holds after its end token

    @property
    def shift(self) -> int:
        """How far a position lies after the row that predicts it."""
        return 1 if self.shifted else 0


@dataclass(frozen=True, kw_only=True)
class Penalties:
    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0
    bias: dict[int, float] = field(default_factory=dict)
    last_n: int | None = None  # only this many of the last tokens count; None counts all

    @property
    def follow_the_reply(self) -> bool:
        return bool(self.presence or self.frequency or self.repetition != 1)


@dataclass(frozen=True, kw_only=True)
class Healing:
    """What was taken back from a prompt's end, and what the reply must therefore start with."""

    tokens: Ints
    text: bytes
    longer: tuple[Ints, ...]  # for each token, those that spell it, all the rest, and more


@dataclass(frozen=True, kw_only=True)
class Task(Generic[P]):
    """What every kind of work has."""

    prompt: Prompt
    parameters: P
    traits: Traits
    seed: int = 0
    repeatable: bool = True  # the seed was given, so the load must not change how rows round
    cache_owner: str | None = None  # whose prompt cache it uses, if any
    request: int | None = None  # the tasks of one request share its time, and its prefill
    prefill_limit: int | None = None  # the most rows of a prefill chunk that the request allows

    @property
    def prefill_rows(self) -> int:
        return min(self.prefill_limit or self.traits.step_rows, self.traits.step_rows)

    @property
    def cacheable(self) -> Prompt:
        """The start of the prompt that may come from the prompt cache, which holds no logits."""
        return self.prompt.truncated(self.parameters.shape.prefilled_length(len(self.prompt)))

    def prefill(self, tokens: Ints, start: int) -> Steps:
        """Stores the K/V of these tokens from `start` on. They start as the prompt does."""
        causal_block = self.parameters.shape.prefix_unit
        return prefill(self.prompt.with_tokens(tokens), start, self.prefill_rows, causal_block)

    def new_reply(self) -> Reply:
        return Reply(max_tokens=0)


@dataclass(frozen=True, kw_only=True)
class GenerateTask(Task[P]):
    max_tokens: int
    is_open_ended: bool = False  # `max_tokens` is only where the context or the model ends it
    min_tokens: int = 0  # no end token stands in these first positions
    penalties: Penalties = field(default_factory=Penalties)
    top_logprobs: int | None = None  # None asks for no log-probabilities at all
    suffix: Ints = field(default_factory=lambda: np.empty(0, np.int32))  # makes it an infill
    time_limit: float = 0  # in seconds, after which an infill that has a whole line writes no more
    healing: Healing | None = None
    prediction: Ints = field(default_factory=lambda: np.empty(0, np.int32))  # of the reply
    grammar: str | None = None  # as llguidance takes it
    # The tokens that would complete a banned word, by the bytes of the word that come before them.
    banned_endings: dict[bytes, set[int]] = field(default_factory=dict)
    previews: bool = False  # report the tokens that are not final too
    # A first canvas that has only these before its end is denoised again. None never retries.
    blank_tokens: frozenset[int] | None = None

    @property
    def is_infill(self) -> bool:
        return len(self.suffix) > 0

    def new_reply(self) -> Reply:
        return Reply(
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            end_tokens=self.traits.end_tokens,
            top_logprobs=self.top_logprobs,
        )


@dataclass(frozen=True, kw_only=True)
class ScoreTask(Task[P]):
    """Gives the log-probabilities of the prompt's own tokens."""

    first: int  # the first position to score: from 1, up to the prompt's length for none
    alternatives: int = 0
    continuation: GenerateTask[P] | None = None  # writes a reply after the scores

    @property
    def cacheable(self) -> Prompt:
        return self.prompt.truncated(self.parameters.shape.prefilled_length(self.first))


@dataclass(frozen=True, kw_only=True)
class DecideTask(Task[P]):
    """Gives the probabilities of each question's options. The prompt is what all forms share."""

    forms: tuple[Form, ...]


def reply_task(task: Task[P]) -> GenerateTask[P] | None:
    """Returns the part of a task that writes a reply, if it has one."""
    if isinstance(task, ScoreTask):
        return task.continuation
    return task if isinstance(task, GenerateTask) else None
