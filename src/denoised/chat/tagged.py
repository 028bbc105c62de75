"""Parses Nemotron's calls: <function=f><parameter=city>Oslo</parameter></function>

Strings have no quotes or escapes, so a value's type comes from the tool's schema.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from denoised.chat.branches import Branches
from denoised.chat.calls import ToolCall, inside_json_string, tool_call
from denoised.chat.schemas import ALL_TYPES, Schema, types_of
from denoised.chat.values import read_typed_value

FUNCTION_START = "<function="
FUNCTION_END = "</function>"
PARAMETER_START = "<parameter="
PARAMETER_END = "</parameter>"

_FUNCTION = re.compile(rf"\s*{FUNCTION_START}([^>]*)>")
_BETWEEN_CALLS = re.compile(rf"{FUNCTION_END}\s*</?tool_call>")


@dataclass(frozen=True)
class Parameter:
    types: Collection[str] = ALL_TYPES
    words: Collection[str] = ()  # the strings of its enum, which may look like other values

    def read(self, text: str) -> Any:
        """Text stays a string unless it spells a value of another type that is allowed."""
        try:
            value, kind = read_typed_value(text)
        except (ValueError, RecursionError):
            return text
        if "string" not in self.types:
            return value
        is_other = kind != "string" and kind in self.types and text == text.strip()
        return value if is_other and text not in self.words else text


@dataclass(frozen=True)
class Signature:
    """What a tool's schema says of its parameters."""

    named: Mapping[str, Parameter] = field(default_factory=dict)
    others: Parameter = field(default_factory=Parameter)


@dataclass(frozen=True, kw_only=True)
class _Tag:
    opens: bool
    name: str  # of the parameter that the tag opens
    start: int
    end: int


def signature_of(schema: Schema) -> Signature:
    branches = Branches(schema)
    named: dict[str, list[Schema]] = {}
    others: list[Schema] = []
    for branch in branches.of(schema):
        if isinstance(properties := branch.get("properties"), dict):
            for name, value in properties.items():
                named.setdefault(name, []).extend(branches.of(value))
        others += branches.of(branch.get("additionalProperties"))
    parameters = {name: _parameter(alternatives) for name, alternatives in named.items()}
    return Signature(parameters, _parameter(others))


def _parameter(branches: list[Schema]) -> Parameter:
    types = {kind for branch in branches for kind in types_of(branch)}
    enums = [branch["enum"] for branch in branches if isinstance(branch.get("enum"), list)]
    words = {value for values in enums for value in values if isinstance(value, str)}
    return Parameter(types or ALL_TYPES, words)


def inside_tagged_string(text: str, quote: str) -> bool:
    if text.lstrip().startswith("{"):
        return inside_json_string(text, quote)
    opened = text.count(PARAMETER_START)
    has_ended = text.rstrip().removesuffix(FUNCTION_END).rstrip().endswith(PARAMETER_END)
    return opened > text.count(PARAMETER_END) or (opened > 0 and not has_ended)


def read_tagged_call(text: str, tools: Mapping[str, Signature]) -> ToolCall | None:
    function = _FUNCTION.match(text)
    if not function:
        return None
    body = text[function.end() :].rstrip()
    if not body.endswith((FUNCTION_END, PARAMETER_END)):
        return None
    body = body.removesuffix(FUNCTION_END)
    signature = tools.get(function[1], Signature())
    tags = _tags(body, signature.named)
    values = _balanced_values(body, tags)
    if values is None:
        values = _unbalanced_values(body, _true_openings(body, tags, signature.named))
    if values is None:
        return None
    arguments = {}
    for name, value in values.items():
        parameter = signature.named.get(name, signature.others)
        arguments[name] = parameter.read(_without_padding(value))
    return tool_call(function[1], arguments)


def _tags(body: str, declared: Collection[str]) -> list[_Tag]:
    # A name may have angle brackets only if the tool has declared it.
    with_brackets = [re.escape(name) for name in declared if re.search("[<>]", name)]
    any_name = "|".join([*with_brackets, r"[^<>\n]*"])
    return [
        _Tag(opens=found[1] is not None, name=found[1] or "", start=found.start(), end=found.end())
        for found in re.finditer(f"{PARAMETER_START}({any_name})>|{PARAMETER_END}", body)
    ]


def _balanced_values(body: str, tags: list[_Tag]) -> dict[str, str] | None:
    """If every tag is closed, those inside a value are its text, as in a file of examples."""
    values = {}
    open_tags: list[_Tag] = []
    last_end = 0
    for tag in tags:
        if not open_tags and (not tag.opens or body[last_end : tag.start].strip()):
            return None
        if tag.opens:
            open_tags.append(tag)
            continue
        opening = open_tags.pop()
        if not open_tags:
            values[opening.name] = body[opening.end : tag.start]
            last_end = tag.end
    if open_tags or body[last_end:].strip():
        return None
    return values


def _true_openings(body: str, tags: list[_Tag], declared: Collection[str]) -> list[_Tag]:
    """Returns the opening tags that start a parameter. The others are text inside a value."""
    openings: list[_Tag] = []
    for tag in tags:
        if not tag.opens:
            continue
        if not openings:
            openings.append(tag)
            continue
        before = body[openings[-1].end : tag.start]
        has_own_line = before.endswith("\n") and body.startswith("\n", tag.end)
        follows_closing = before.rstrip().endswith(PARAMETER_END)
        is_expected = not declared or (
            tag.name in declared and all(tag.name != opening.name for opening in openings)
        )
        if has_own_line or follows_closing or is_expected:
            openings.append(tag)
    return openings


def _unbalanced_values(body: str, openings: list[_Tag]) -> dict[str, str] | None:
    """A value whose closing tag is missing ends at the next parameter, or at the function's end."""
    if not openings or body[: openings[0].start].strip() or _BETWEEN_CALLS.search(body):
        return None
    values = {}
    ends = [tag.start for tag in openings[1:]] + [len(body)]
    for tag, end in zip(openings, ends, strict=True):
        text = body[tag.end : end]
        value, closing, after = text.rpartition(PARAMETER_END)
        if closing and after.strip():
            return None
        values[tag.name] = value if closing else text
    return values


def _without_padding(value: str) -> str:
    return value.removeprefix("\n").removesuffix("\n")
