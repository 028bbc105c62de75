"""A decision as the engine gets it: replies that are written already, but for one blank a line."""

from dataclasses import dataclass

from denoised.steps.arrays import Ints


@dataclass(frozen=True)
class Line:
    """The answer to one question."""

    lead: list[int]  # the tokens before its blank
    # For each option, its spellings from the blank on. The first stands there once the option is
    # chosen. Only a causal model gets spellings of several tokens.
    spellings: list[list[list[int]]]

    @property
    def length(self) -> int:
        longest = max(len(spelling) for option in self.spellings for spelling in option)
        return len(self.lead) + longest


@dataclass(frozen=True, kw_only=True)
class Form:
    """A prompt, and the lines of its reply."""

    rest: Ints  # of its prompt, after the task's
    lines: list[Line]
    end: int  # the token that ends a turn
    padding: int

    @property
    def length(self) -> int:
        """The most tokens that it adds to the task's prompt."""
        return len(self.rest) + sum(line.length for line in self.lines) + 1
