"""How a model sets its thinking apart from its answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Channel:
    open: str
    close: str
    label: str = ""  # may follow the opening marker, and is no part of the thought
    padding: str = ""  # may follow the closing marker, and is no part of the answer


@dataclass(frozen=True)
class Syntax:
    thoughts: tuple[Channel, ...] = ()

    @property
    def markers(self) -> list[str]:
        return [marker for channel in self.thoughts for marker in (channel.open, channel.close)]


_THINK_TAGS = Channel("<think>", "</think>", label="\n", padding="\n\n")

GEMMA = Syntax((Channel("<|channel>", "<channel|>", label="thought\n"), _THINK_TAGS))


def syntax_of(template: str) -> Syntax:
    """For a family with no syntax of its own."""
    return Syntax((_THINK_TAGS,) if _THINK_TAGS.open in template else ())
