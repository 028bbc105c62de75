"""Images in a conversation. Until the prompt is tokenised, a mark in the text stands for each.

A mark is the image's number between two lone surrogates, which no text of a request can hold.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_OPEN = "\udffe"
_CLOSE = "\udfff"
MARK = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")


@dataclass(frozen=True, kw_only=True)
class GivenImage:
    param: str  # where the request has it
    data: str = field(repr=False)  # a file in base64
    is_low_detail: bool = False
    owner: str = ""  # only requests of the same owner may share the work of decoding it


def mark(number: int) -> str:
    return f"{_OPEN}{number}{_CLOSE}"


def joined_lines(texts: Iterable[str]) -> str:
    """Puts a line break between two texts, and none beside an image, as the templates do."""
    parts: list[str] = []
    for text in texts:
        if parts and not parts[-1].endswith(_CLOSE) and not text.startswith(_OPEN):
            parts.append("\n")
        parts.append(text)
    return "".join(parts)


def with_marks_last(text: str) -> str:
    if _OPEN not in text:
        return text
    marks = [found[0] for found in MARK.finditer(text)]
    return "\n".join(filter(None, MARK.split(text)[::2])) + "".join(marks)


def with_marks_after(ending: str, parts: list[str]) -> list[str]:
    """Moves the marks that stand just before this text to just behind it."""
    if not any(_OPEN in part for part in parts):
        return parts
    pattern = f"((?:{_OPEN}[0-9]+{_CLOSE})++)({re.escape(ending)})"
    return [re.sub(pattern, r"\2\1", "".join(parts))]
