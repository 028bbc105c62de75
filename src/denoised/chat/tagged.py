"""Parses Nemotron's calls: <function=f><parameter=city>Oslo</parameter></function>

Strings have no quotes or escapes, so a value's type comes from the tool's schema.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from denoised.chat.branches import ALL_TYPES, Branches, types_of
from denoised.chat.calls import ToolCall, inside_json_string, read_value, tool_call
from denoised.chat.schemas import Schema

FUNCTION_START, FUNCTION_END = "<function=", "</function>"
PARAMETER_START, PARAMETER_END = "<parameter=", "</parameter>"

_FUNCTION = re.compile(rf"\s*{FUNCTION_START}([^>]*)>")
_BETWEEN_CALLS = re.compile(rf"{FUNCTION_END}\s*</?tool_call>")


@dataclass(frozen=True)
class Parameter:
    types: Collection[str] = ALL_TYPES
    words: Collection[str] = ()  # the strings of its enum, which may look like other values

    def read(self, text: str) -> Any:
        """Text stays a string unless it spells a value of another type that is allowed."""
        try:
            value, kind = read_value(text)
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


def signature_of(schema: Schema) -> Signature:
    branches, named, others = Branches(schema), dict[str, list[Schema]](), list[Schema]()
    for branch in branches.of(schema):
        properties = branch.get("properties")
        for name, own in properties.items() if isinstance(properties, dict) else ():
            named.setdefault(name, []).extend(branches.of(own))
        others += branches.of(branch.get("additionalProperties"))
    return Signature({name: _parameter(own) for name, own in named.items()}, _parameter(others))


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
    if not (function := _FUNCTION.match(text)):
        return None
    body = text[function.end() :].rstrip()
    if not body.endswith((FUNCTION_END, PARAMETER_END)):
        return None
    body, signature = body.removesuffix(FUNCTION_END), tools.get(function[1], Signature())
    # A name may have angle brackets only if the tool has declared it.
    names = [re.escape(name) for name in signature.named if re.search("[<>]", name)]
    name_pattern = "|".join([*names, r"[^<>\n]*"])
    tags = list(re.finditer(f"{PARAMETER_START}({name_pattern})>|{PARAMETER_END}", body))
    values = _balanced_values(body, tags)
    if values is None:
        openings = [tag for tag in tags if tag[1] is not None]
        values = _unbalanced_values(body, openings, signature.named)
    if values is None:
        return None
    arguments = {
        name: signature.named.get(name, signature.others).read(_without_padding(value))
        for name, value in values.items()
    }
    return tool_call(function[1], arguments)


def _balanced_values(body: str, tags: list[re.Match[str]]) -> dict[str, str] | None:
    """If every tag is closed, those inside a value are its text, as in a file of examples."""
    values, open_tags, end = {}, list[re.Match[str]](), 0
    for tag in tags:
        if not open_tags and (tag[1] is None or body[end : tag.start()].strip()):
            return None
        if tag[1] is not None:
            open_tags.append(tag)
            continue
        opening = open_tags.pop()
        if not open_tags:
            values[opening[1]], end = body[opening.end() : tag.start()], tag.end()
    return None if open_tags or body[end:].strip() else values


def _unbalanced_values(
    body: str, openings: list[re.Match[str]], declared: Collection[str]
) -> dict[str, str] | None:
    """A value whose closing tag is missing ends at the next parameter, or at the function's end."""
    tags: list[re.Match[str]] = []
    for tag in openings:
        before = body[tags[-1].end() if tags else 0 : tag.start()]
        has_own_line = before.endswith("\n") and body.startswith("\n", tag.end())
        is_expected = not declared or (tag[1] in declared and all(tag[1] != t[1] for t in tags))
        if not tags or has_own_line or is_expected or before.rstrip().endswith(PARAMETER_END):
            tags.append(tag)
    if not tags or body[: tags[0].start()].strip() or _BETWEEN_CALLS.search(body):
        return None
    values = {}
    ends = [tag.start() for tag in tags[1:]] + [len(body)]
    for tag, end in zip(tags, ends, strict=True):
        text = body[tag.end() : end]
        value, closing, after = text.rpartition(PARAMETER_END)
        if closing and after.strip():
            return None
        values[tag[1]] = value if closing else text
    return values


def _without_padding(value: str) -> str:
    return value.removeprefix("\n").removesuffix("\n")
