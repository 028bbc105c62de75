"""How a model sets its thinking and its tool calls apart from its answer."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from denoised.chat.calls import (
    ARGUMENTS_BEGIN,
    ToolCall,
    inside_gemma_string,
    inside_json_string,
    read_gemma_call,
    read_json_call,
    read_sectioned_call,
)
from denoised.chat.tagged import FUNCTION_START, inside_tagged_string


@dataclass(frozen=True, kw_only=True)
class Channel:
    open: str
    close: str
    label: str = ""  # may follow the opening marker, and is no part of the thought
    padding: str = ""  # may follow the closing marker, and is no part of the answer

    @property
    def empty(self) -> str:
        return self.open + self.label + self.close


@dataclass(frozen=True, kw_only=True)
class CallForm:
    open: str
    close: str
    quote: str
    # Both take the text between the markers, and the quote as it stands in that text.
    read: Callable[[str, str], ToolCall | None]
    inside_string: Callable[[str, str], bool]
    section: tuple[str, ...] = ()  # markers before all calls, before arguments, and after all calls
    tagged: bool = False  # a call is written with a tag for each parameter, or else as JSON
    # A call that lacks its opening marker is recognised by `before_name`, then a tool's name, and
    # then one of the characters in `after_name`.
    before_name: str = ""
    after_name: str = ""


@dataclass(frozen=True)
class Turns:
    open: str
    close: str


@dataclass(frozen=True, kw_only=True)
class Syntax:
    thoughts: tuple[Channel, ...] = ()
    calls: CallForm | None = None
    plain_schemas: bool = False  # the template garbles references and unions
    turns: Turns | None = None  # the template leaves these unbalanced around calls
    result_end: str = ""  # ends a tool's result, if the result's images belong behind it

    @property
    def markers(self) -> list[str]:
        markers = []
        for channel in self.thoughts:
            markers += [channel.open, channel.close]
        if self.calls:
            markers += [self.calls.open, self.calls.close, self.calls.quote, *self.calls.section]
        return markers


THINK_TAGS = Channel(open="<think>", close="</think>", label="\n", padding="\n\n")
JSON_IN_TAGS = CallForm(
    open="<tool_call>",
    close="</tool_call>",
    quote='"',
    read=read_json_call,
    inside_string=inside_json_string,
)
TAGGED = replace(
    JSON_IN_TAGS,
    inside_string=inside_tagged_string,
    tagged=True,
    before_name=FUNCTION_START,
    after_name=">",
)
SECTIONED = CallForm(
    open="<|tool_call_begin|>",
    close="<|tool_call_end|>",
    quote='"',
    read=read_sectioned_call,
    inside_string=inside_json_string,
    section=("<|tool_calls_section_begin|>", ARGUMENTS_BEGIN, "<|tool_calls_section_end|>"),
)

GEMMA = Syntax(
    thoughts=(Channel(open="<|channel>", close="<channel|>", label="thought\n"), THINK_TAGS),
    calls=CallForm(
        open="<|tool_call>",
        close="<tool_call|>",
        quote='<|"|>',
        read=read_gemma_call,
        inside_string=inside_gemma_string,
        before_name="call:",
        after_name="{(",
    ),
    plain_schemas=True,
    turns=Turns("<|turn>", "<turn|>\n"),
    result_end='<|"|>}<tool_response|>',
)


def syntax_of(template: str) -> Syntax:
    """Infers the syntax from a chat template, for a family that declares none."""
    # A template's strings have their line breaks escaped, or else as they are.
    paddings = re.findall(f"{THINK_TAGS.close}(\n+)", template.replace("\\n", "\n"))
    thought = replace(THINK_TAGS, padding=max(paddings, key=len, default=THINK_TAGS.padding))
    forms = [SECTIONED, TAGGED if FUNCTION_START in template else JSON_IN_TAGS]
    return Syntax(
        thoughts=(thought,) if THINK_TAGS.open in template else (),
        calls=next((form for form in forms if form.open in template), None),
    )
