"""Everything that decoding one reply needs to know."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from denoised.steps import Ints

Ranking = Literal["confidence", "origin", "maskgit_plus", "topk_margin", "entropy"]


@dataclass(frozen=True)
class MaskedSampler:
    """The fields that a user may set have the names of their options."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    ranking: Ranking = "confidence"
    schedule: Literal["even", "dream"] = "even"
    diffusion_steps: int = 0  # 0 is one for each slot
    guidance_scale: float = 0.0
    block_length: int = 0  # 0 is one of the next two
    reference_block_length: int = 0  # 0 is the whole reply
    fast_block_length: int = 32
    confidence_threshold: float = 0.9
    confidence_factor: float = 0.0
    dual_cache: bool = True
    vicinity_refresh: bool = False
    window_length: int = 0  # 0 is the whole block
    cheap_rows: int = 512  # a step with more is bound by arithmetic, so requests share these out
    short_tail: bool = True
    tail_length: int = 96
    early_stop: bool = True
    end_needs_full_pass: bool = False  # stale K/V makes the model too sure that the reply ends
    when_crowded: dict[str, Any] = field(default_factory=dict)  # other values for some of these


@dataclass(frozen=True)
class CanvasSampler:
    canvas_length: int = 256
    canvas_steps: int = 48
    canvas_t_max: float = 0.8
    canvas_t_min: float = 0.4
    canvas_entropy_bound: float = 0.1
    canvas_stability: int = 1
    canvas_confidence: float = 0.005


Sampler = MaskedSampler | CanvasSampler


@dataclass(frozen=True)
class Traits:
    """What decoding needs to know of the model."""

    vocabulary_size: int
    end_tokens: frozenset[int]
    mask_token: int = -1
    shifted: bool = False  # row i - 1 predicts slot i
    has_cache: bool = True
    step_rows: int = 0  # of a canvas model: the most rows in one step


@dataclass(frozen=True)
class Penalties:
    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0
    bias: dict[int, float] = field(default_factory=dict)

    @property
    def follow_the_reply(self) -> bool:
        return bool(self.presence or self.frequency or self.repetition != 1)


@dataclass(frozen=True)
class Task:
    prompt: Ints
    max_tokens: int
    seed: int
    sampler: Sampler
    traits: Traits
    penalties: Penalties = field(default_factory=Penalties)
    top_logprobs: int | None = None  # None is no log-probabilities at all
    repeatable: bool = True  # its seed was given, so the load must not change how it is decoded
    cache_owner: str | None = None  # whose prompt cache it uses, if any
    suffix: Ints = field(default_factory=lambda: np.empty(0, np.int32))  # makes it an infill
    grammar: str | None = None  # as llguidance takes it
    drafts: bool = False  # report what is not final too
    # A first canvas that has only these before its end is denoised again. None is no retries.
    blank_tokens: frozenset[int] | None = None
