"""A decision as the engine gets it: replies that are written already, but for one slot a line."""

from dataclasses import dataclass

from denoised.steps import Ints


@dataclass(frozen=True)
class Line:
    """The answer to one question."""

    lead: list[int]  # the tokens before its slot
    labels: list[list[int]]  # for each option, the tokens that choose it in the slot
    spellings: list[list[int]]  # and what stands from the slot on, once it is chosen


@dataclass(frozen=True)
class Form:
    """A prompt, and the lines of its reply."""

    rest: Ints  # of its prompt, after the task's
    lines: list[Line]
    end: int  # the token that ends a turn
    padding: int

    @property
    def length(self) -> int:
        """The most tokens that it adds to the task's prompt."""
        reply = sum(len(line.lead) + max(map(len, line.spellings)) for line in self.lines)
        return len(self.rest) + reply + 1
