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

# Picks an allowed token for a slot. It returns None if the step has no logits for that slot.
Choose = Callable[[int, "Matcher"], tuple[int, TokenLogprobs] | None]


class Matcher(Protocol):
    """A place in a grammar."""

    @property
    def complete(self) -> bool:
        """Nothing more may follow."""

    def accept(self, token: int) -> bool:
        """Moves past the token, if it is allowed."""

    def take_forced(self, most: int) -> list[int]:
        """Moves past the tokens for which there is no choice."""

    def allowed(self) -> Flags: ...

    def copy(self) -> "Matcher": ...


@dataclass
class Path:
    tokens: list[int] = field(default_factory=list)
    supplied: dict[int, TokenLogprobs] = field(default_factory=dict)  # where the grammar chose
    overruled: bool = False  # a settled token was refused, so none after it counts


def follow(matcher: Matcher, proposed: Ints, settled: Flags, room: int, choose: Choose) -> Path:
    path = Path()
    while (at := len(path.tokens)) < room and not matcher.complete:
        offered = at < len(settled) and settled[at] and not path.overruled
        if offered and matcher.accept(token := int(proposed[at])):
            path.tokens.append(token)
            continue
        path.overruled |= bool(offered)
        if forced := matcher.take_forced(room - at):
            for slot, token in enumerate(forced, at):
                if slot < len(settled) and settled[slot] and proposed[slot] != token:
                    path.overruled = True
                path.supplied[slot] = TokenLogprobs(0.0, [(token, 0.0)])
            path.tokens += forced
        elif offered and (chosen := choose(at, matcher)):
            if not matcher.accept(chosen[0]):  # or the next step would try the same again
                raise GenerationFailed("the model has no token that the grammar allows")
            path.tokens.append(chosen[0])
            path.supplied[at] = chosen[1]
        else:
            break
    return path


def forced_start(matcher: Matcher, room: int) -> Path:
    return follow(matcher, np.empty(0, np.int32), np.empty(0, np.bool_), room, lambda *_: None)


def allowed_only(output: Output, row: int, matcher: Matcher) -> Floats:
    """One row of logits, without the tokens that the grammar forbids."""
    return np.where(matcher.allowed(), output.logits(np.array([row], np.int32)), np.float32(NEVER))
