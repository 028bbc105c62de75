"""How a model sets its thinking and its tool calls apart from its answer."""

from collections.abc import Callable
from dataclasses import dataclass

from denoised.chat.calls import (
    ToolCall,
    inside_gemma_string,
    inside_json_string,
    read_gemma_call,
    read_json_call,
)


@dataclass(frozen=True)
class Channel:
    open: str
    close: str
    label: str = ""  # may follow the opening marker, and is no part of the thought
    padding: str = ""  # may follow the closing marker, and is no part of the answer


@dataclass(frozen=True)
class CallForm:
    open: str
    close: str
    quote: str
    # Both take the text between the markers, and the quote as it stands in that text.
    read: Callable[[str, str], ToolCall | None]
    inside_string: Callable[[str, str], bool]


@dataclass(frozen=True)
class Turns:
    open: str
    close: str


@dataclass(frozen=True)
class Syntax:
    thoughts: tuple[Channel, ...] = ()
    calls: CallForm | None = None
    plain_schemas: bool = False  # its template garbles references and unions
    turns: Turns | None = None  # its template leaves these unbalanced around calls

    @property
    def markers(self) -> list[str]:
        calls = [self.calls.open, self.calls.close, self.calls.quote] if self.calls else []
        return [marker for each in self.thoughts for marker in (each.open, each.close)] + calls


THINK_TAGS = Channel("<think>", "</think>", label="\n", padding="\n\n")
JSON_IN_TAGS = CallForm("<tool_call>", "</tool_call>", '"', read_json_call, inside_json_string)

GEMMA = Syntax(
    thoughts=(Channel("<|channel>", "<channel|>", label="thought\n"), THINK_TAGS),
    calls=CallForm("<|tool_call>", "<tool_call|>", '<|"|>', read_gemma_call, inside_gemma_string),
    plain_schemas=True,
    turns=Turns("<|turn>", "<turn|>\n"),
)


def syntax_of(template: str) -> Syntax:
    """Infers the syntax from a chat template, for a family that declares none."""
    return Syntax(
        thoughts=(THINK_TAGS,) if THINK_TAGS.open in template else (),
        calls=JSON_IN_TAGS if JSON_IN_TAGS.open in template else None,
    )
