"""Reads the parts of a message as text, in any dialect.

A part that the model cannot read becomes a note. An agent sends its whole history at every turn, so
to refuse such a part would end its session. Only the newest user message is refused for one.
"""

import json
import re
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator

from denoised.chat.images import joined_lines
from denoised.errors import InvalidRequest
from denoised.host import system

NEEDS_PROJECTOR = "the model reads text only, unless it is served with a projector (--mmproj)"
AVAILABLE = re.compile(r"^The tool (\S+) is available\.$", re.MULTILINE)  # see `available`

# The key that holds the text, by the part's type.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}
# What the note calls a part, by its type.
_UNREADABLE = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_embeds"), "An image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "A recording"),
    **dict.fromkeys(("video", "video_url", "input_video"), "A video"),
    **dict.fromkeys(("document", "file", "input_file", "container_upload"), "A file"),
    **dict.fromkeys(("browser_state", "computer_screenshot"), "A view of the screen"),
}
# What another provider's own tools left in a session that began there.
_HOSTED = re.compile(r"\w+_tool_(use|result|listing)|fallback")
_TEXT_URL = re.compile(r"data:(?:text/[\w.+-]+|application/json)(?:;[\w=-]+)*;base64,")
# Claude Code starts its system prompt with this line. It differs in every request, so it would
# defeat the prompt cache. A proxy may have joined the rest to it with no line break.
_BILLING_LINE = re.compile(
    r"\A\s*x-anthropic-billing-header(?::(?: *\w+=[^;\s]*;)++ *+(?!\w+=)|.*)\r?\n?"
)


def available(tool: str) -> str:
    return f"The tool {tool} is available."


def defining(tool: dict[str, Any]) -> str:
    definition = json.dumps(tool, ensure_ascii=False)
    return f"This tool is available, and is called like any other: {definition}"


def as_parts(content: Any) -> Any:
    """Reads a string as one part of text. Anything else is left for validation."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(content: Any) -> Any:
    """Joins a list of parts. Anything else is left for validation."""
    return joined_lines(map(part_text, content)) if isinstance(content, list) else content


def system_text_of(content: Any) -> Any:
    """Joins the parts of a system message, and leaves out a billing line."""
    if not isinstance(content, list | str):
        return content
    parts = content if isinstance(content, list) else [content]
    texts = []
    for part in parts:
        text, billing_lines = _BILLING_LINE.subn("", part_text(part))
        if text or billing_lines == 0:
            texts.append(text)
    return "\n".join(texts)


Content = Annotated[
    str, BeforeValidator(text_of, json_schema_input_type=str | list[dict[str, Any]])
]


def part_text(part: Any) -> str:
    text = _readable_text(part)
    if text is not None:
        return text
    system.warn_once("a part of a message was left out of a prompt, as this model cannot read it")
    name = _UNREADABLE.get(part["type"], "The work of a hosted tool")
    return f"[{name} was here, which this model cannot read.]"


def newest_user_message(roles: Sequence[Any]) -> int | None:
    """Returns the index of the user's message that the reply answers, unless a turn follows it."""
    for index in reversed(range(len(roles))):
        is_continued = roles[index] == "assistant" and index == len(roles) - 1
        if roles[index] not in ("system", "developer") and not is_continued:
            return index if roles[index] == "user" else None
    return None


def refuse_unreadable(content: Any, place: str) -> None:
    """Checks the content of the newest user message. In `place`, {} stands for a part's index."""
    if not isinstance(content, list):
        return
    for index, part in enumerate(content):
        with suppress(ValueError):  # validation names what is wrong with it
            if _readable_text(part) is None:
                kind = part["type"] if part["type"] in _UNREADABLE else "of a hosted tool"
                param = place.format(index)
                message = f"{param}: this model cannot read a part of the type {kind}"
                if _UNREADABLE.get(kind) == "An image":
                    message += f"; {NEEDS_PROJECTOR}"
                raise InvalidRequest(message, param=param)


def _readable_text(part: Any) -> str | None:
    """Returns None for a part that the model cannot read."""
    if isinstance(part, dict) and "type" not in part:
        part = part | {"type": "text"}
    match part:
        case str(text):
            return text
        case {"type": str(kind)} if isinstance(part.get(_TEXT_KEYS.get(kind)), str):
            return str(part[_TEXT_KEYS[kind]])
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _headed(part, ("title", "context"), text)
        case {"type": "document", "source": {"type": "content", "content": str() | list() as own}}:
            return _headed(part, ("title", "context"), text_of(own))
        case {"type": "search_result", "content": str() | list() as own}:
            return _headed(part, ("title", "source"), text_of(own))
        case {"type": "tool_reference"} if name := part.get("tool_name") or part.get("name"):
            return available(str(name))
        case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
            return defining(definition)
        case {"type": "tool_addition", "tool": {"name": str(name)}}:
            return available(name)
        case {"type": "tool_removal", "tool": {"name": str(name)}}:
            return f"The tool {name} is no longer available."
        case {"type": "compaction"}:  # a summary that stands for earlier turns
            return str(part.get("content") or "")
        case {"type": "file", "file": dict(file)}:
            return _text_file(file)
        case {"type": "input_file"}:
            return _text_file(part)
        case {"type": str(kind)} if kind in _UNREADABLE or _HOSTED.fullmatch(kind):
            return None
    raise ValueError('each part must be like {"type": "text", "text": "..."}')


def _text_file(file: dict[str, Any]) -> str | None:
    data = file.get("file_data")
    if not isinstance(data, str):
        return None
    if heading := _TEXT_URL.match(data):
        with suppress(ValueError):  # the data is not base64, or not UTF-8
            text = b64decode(data[heading.end() :]).decode("utf-8-sig")
            return _headed(file, ("filename",), text)
    return None


def _headed(part: dict[str, Any], keys: tuple[str, ...], text: str) -> str:
    """Returns the text under a line for each of these keys that the part has."""
    citations = part.get("citations")
    if isinstance(citations, dict) and citations.get("enabled"):
        system.warn_once("a request's citations are ignored, as these models cannot make them")
    headings = [part[key] for key in keys if part.get(key) and isinstance(part[key], str)]
    return "\n".join([*headings, text])
