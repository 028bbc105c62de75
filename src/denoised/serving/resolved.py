"""A request once it has the server's defaults and has been checked against the model.

Nothing in it is unset. Where a field is None, that has a meaning of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from denoised.admission.sizing import ContextRequest
from denoised.chat.decisions import Decision
from denoised.chat.parser import ParseOptions
from denoised.decoding.parameters import Parameters
from denoised.decoding.task import Penalties
from denoised.grammar.constraints import Constraints
from denoised.serving.request import Prompts, ReplyFormat
from denoised.telemetry.trace import Asked


@dataclass(frozen=True, kw_only=True)
class Generation:
    """How a reply is written and read."""

    max_tokens: int | None  # None sets no limit beyond the model's own
    min_tokens: int
    ignores_end: bool  # every position up to the limit counts as one of `min_tokens`
    penalties: Penalties
    constraints: Constraints | None
    bad_words: Sequence[str]
    suffix: str
    prediction: str
    parsing: ParseOptions
    raw: bool
    thinking_budget: int | None  # None lets a thought run on
    thinking_budget_message: str


@dataclass(frozen=True, kw_only=True)
class _Resolved:
    parameters: Parameters
    seed: int
    is_seeded: bool  # the seed was given, and was not drawn for it
    uses_cache: bool
    cache_salt: str
    context: ContextRequest
    timeout: float | None  # None lets it run for ever
    format: ReplyFormat
    chunk_chars: int
    is_large: bool  # its body is, and so is worked on alone
    asked: Asked  # for its audit records


@dataclass(frozen=True, kw_only=True)
class ResolvedPrompts(_Resolved):
    """What a `Generate` or a `Score` comes to."""

    prompts: Prompts
    generation: Generation | None  # None writes no reply
    scores_from: int  # a position in the prompt, as a Python index
    preset: str  # the one that runs, or "custom"


@dataclass(frozen=True, kw_only=True)
class ResolvedDecision(_Resolved):
    decision: Decision


Resolved = ResolvedPrompts | ResolvedDecision
