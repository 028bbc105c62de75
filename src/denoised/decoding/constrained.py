"""Constrained decoding: checks settled tokens against a grammar, from left to right."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from denoised.decoding.reply import TokenLogprobs
from denoised.errors import GenerationFailed
from denoised.steps.arrays import Flags, Floats, Ints
from denoised.steps.sampling import NEVER
from denoised.steps.segment import Output


class Matcher(Protocol):
    """A place in a grammar."""

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""

    def accept(self, token: int) -> bool:
        """Moves past the token, if it is allowed."""

    def take_forced(self, most: int) -> list[int]:
        """Moves past the tokens for which there is no choice."""

    def allowed(self) -> Flags: ...

    def copy(self) -> "Matcher": ...


# Picks an allowed token for an index of the proposal, or None if the step has no logits for it.
Choose = Callable[[int, Matcher], tuple[int, TokenLogprobs] | None]


@dataclass
class Path:
    """Tokens that a grammar has accepted."""

    tokens: list[int] = field(default_factory=list)
    supplied: dict[int, TokenLogprobs] = field(default_factory=dict)  # where the grammar chose
    overruled: bool = False  # a settled token was refused, so none after it counts


def follow(matcher: Matcher, proposed: Ints, settled: Flags, room: int, choose: Choose) -> Path:
    """Moves the matcher along the proposed tokens, as far as they are settled and allowed."""

    def is_settled(index: int) -> bool:
        return index < len(settled) and bool(settled[index])

    path = Path()
    while len(path.tokens) < room and not matcher.complete:
        index = len(path.tokens)
        is_offered = is_settled(index) and not path.overruled
        if is_offered and matcher.accept(int(proposed[index])):
            path.tokens.append(int(proposed[index]))
            continue
        if is_offered:
            path.overruled = True
        if forced := matcher.take_forced(room - index):
            for forced_index, token in enumerate(forced, index):
                if is_settled(forced_index) and proposed[forced_index] != token:
                    path.overruled = True
                path.supplied[forced_index] = TokenLogprobs(0.0, [(token, 0.0)])
            path.tokens += forced
            continue
        chosen = choose(index, matcher) if is_offered else None
        if not chosen:
            break
        token, logprobs = chosen
        require_allowed(matcher, token)
        path.tokens.append(token)
        path.supplied[index] = logprobs
    return path


def choose_none(index: int, matcher: Matcher) -> None:
    """The `Choose` for a moment at which there are no logits."""


def forced_start(matcher: Matcher, room: int) -> Path:
    return follow(matcher, np.empty(0, np.int32), np.empty(0, np.bool_), room, choose_none)


def require_allowed(matcher: Matcher, token: int) -> None:
    """Moves past a token that was drawn among the allowed ones. Trying again would never end."""
    if not matcher.accept(token):
        raise GenerationFailed("the model has no token that the grammar allows")


def allowed_only(output: Output, row: int, matcher: Matcher) -> Floats:
    """Returns one row of logits, without the tokens that the grammar forbids."""
    logits = output.logits(np.array([row], np.int32))
    return np.where(matcher.allowed(), logits, np.float32(NEVER))
