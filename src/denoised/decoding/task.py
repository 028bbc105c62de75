"""Everything that decoding one reply needs to know."""

from dataclasses import dataclass, field

import numpy as np

from denoised.decoding.forms import Form
from denoised.decoding.method import Method
from denoised.steps.arrays import Ints


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What decoding needs to know of the model."""

    vocabulary_size: int
    end_tokens: frozenset[int]
    mask_token: int = -1
    shifted: bool = False  # row i - 1 predicts slot i
    has_cache: bool = True
    step_rows: int = 0  # see `Method.step_rows`
    pad_token: int | None = None  # what a canvas holds after its end token


@dataclass(frozen=True, kw_only=True)
class Penalties:
    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0
    bias: dict[int, float] = field(default_factory=dict)
    last_n: int = -1  # the tokens that count, from the end; -1 is all

    @property
    def follow_the_reply(self) -> bool:
        return bool(self.presence or self.frequency or self.repetition != 1)


@dataclass(frozen=True)
class Likelihood:
    """Asks for the log-probabilities of the prompt's own tokens."""

    first: int  # the position of the first that is scored; never 0
    alternatives: int


@dataclass(frozen=True, kw_only=True)
class Task:
    prompt: Ints
    max_tokens: int
    seed: int
    method: Method
    traits: Traits
    penalties: Penalties = field(default_factory=Penalties)
    top_logprobs: int | None = None  # None is no log-probabilities at all
    repeatable: bool = True  # its seed was given, so the load must not change how it rounds
    cache_owner: str | None = None  # whose prompt cache it uses, if any
    suffix: Ints = field(default_factory=lambda: np.empty(0, np.int32))  # makes it an infill
    grammar: str | None = None  # as llguidance takes it
    # The tokens that would complete a banned word, by the bytes of the word that come before them.
    banned_endings: dict[bytes, set[int]] = field(default_factory=dict)
    batch_limit: int = 0  # the most rows of a prefill step that the request allows; 0 is any
    drafts: bool = False  # report what is not final too
    # A first canvas that has only these before its end is denoised again. None is no retries.
    blank_tokens: frozenset[int] | None = None
    min_tokens: int = 0  # no end token stands in these first slots
    likelihood: Likelihood | None = None
    forms: tuple[Form, ...] = ()  # make it a decision, whose prompt is what they have in common

    @property
    def prefill_rows(self) -> int:
        return min(self.batch_limit or self.traits.step_rows, self.traits.step_rows)

    @property
    def cacheable(self) -> Ints:
        """The start of the prompt that may come from the prompt cache, which holds no logits."""
        end = self.likelihood.first if self.likelihood else None
        return self.method.prefilled_part(self.prompt[:end])
