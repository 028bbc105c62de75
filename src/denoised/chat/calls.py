"""Parses the text of one tool call. A slip with one reading is mended; other faults give None."""

import re
from dataclasses import dataclass
from typing import Any

from denoised.chat.values import OpenString, ValueReader, read_json, read_plain_json, write_json

NAME_CHARACTER = r"[\w.:/-]"
ARGUMENTS_BEGIN = "<|tool_call_argument_begin|>"

_NAME = f"{NAME_CHARACTER}+"
_GEMMA_START = re.compile(rf"\s*call:({_NAME})\s*(?=[{{(])")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object

    def parsed_arguments(self) -> Any:
        """A number that Python cannot hold becomes a string."""
        return read_plain_json(self.arguments)


def tool_call(name: Any, arguments: Any) -> ToolCall | None:
    if not (isinstance(name, str) and re.fullmatch(_NAME, name) and isinstance(arguments, dict)):
        return None
    return ToolCall(name, re.sub("[\ud800-\udfff]", "\ufffd", write_json(arguments)))


def read_json_call(text: str, quote: str) -> ToolCall | None:
    """Parses Qwen's form: {"name": "f", "arguments": {"city": "Oslo"}}"""
    try:
        call = read_json(text)
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = read_json(arguments)
        return tool_call(call["name"], arguments)
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None


def inside_json_string(text: str, quote: str) -> bool:
    return re.sub(r"\\.", "", text, flags=re.DOTALL).count(quote) % 2 == 1


def read_gemma_call(text: str, quote: str) -> ToolCall | None:
    """Parses Gemma's form, with bare keys and no escapes: call:f{city:<|"|>Oslo<|"|>,days:2}"""
    start = _GEMMA_START.match(text)
    if not start:
        return None
    reader = ValueReader(text[start.end() :], quote)
    try:
        arguments = reader.arguments()
        reader.expect_end()
        return tool_call(start[1], arguments)
    except (ValueError, RecursionError):
        return None


def inside_gemma_string(text: str, quote: str) -> bool:
    start = _GEMMA_START.match(text)
    if not start:
        return False
    try:
        ValueReader(text[start.end() :], quote).arguments()
    except (ValueError, RecursionError) as error:
        return isinstance(error, OpenString)
    return False


def read_sectioned_call(text: str, quote: str) -> ToolCall | None:
    """Parses LLaDA2.2's form: functions.f:0<|tool_call_argument_begin|>{"city": "Oslo"}"""
    label, _, arguments = text.partition(ARGUMENTS_BEGIN)
    name = re.sub(r"^functions\.|:\d+$", "", label.strip())
    try:
        return tool_call(name, read_json(arguments))
    except (ValueError, RecursionError):
        return None
