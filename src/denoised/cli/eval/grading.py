"""Says whether a reply has the expected answer."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from denoised.chat.syntax import GEMMA
from denoised.cli.examples import Example
from denoised.cli.options import Match

_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)")
# Thousands as LaTeX groups them, and as the SI does, with a thin space.
_GROUPING = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\[,;: ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
# Scripts that put no spaces between their words, from Thai on, have no edge of a word to check.
_WORD = r"[0-9a-z\u00c0-\u0dff]"
# A number that goes on, as 7 does in 7.5, is another number.
_WORD_START = rf"(?<!{_WORD})(?<!\d[.,](?=\d))"
_WORD_END = rf"(?!{_WORD})(?!(?<=\d)[.,]\d)"
_AROUND = " .!*`'\""


def answer_in(reply: str) -> str:
    """Drops the thought that some servers leave in the text. A prompt may have opened it."""
    for channel in GEMMA.thoughts:  # they include the <think> tags of other families
        if channel.close in reply:
            return reply.partition(channel.close)[2].lstrip("\n")
        if reply.lstrip().startswith(channel.open):
            return ""
    return reply


def is_right(reply: str, expected: Iterable[str], match: Match) -> bool:
    if match == "regex":
        return any(re.search(pattern, reply, re.IGNORECASE) for pattern in expected)
    reply = _folded(reply)
    if match == "number":
        numbers = _NUMBER.findall(reply)
        return bool(numbers) and Decimal(numbers[-1].replace(",", "")) in map(Decimal, expected)
    answers = map(_folded, expected)
    if match == "equals":
        return any(answer.strip(_AROUND) == reply.strip(_AROUND) for answer in answers)
    return any(re.search(_WORD_START + re.escape(answer) + _WORD_END, reply) for answer in answers)


def check_expected(example: Example, match: Match) -> None:
    """Raises `ValueError` for an answer that cannot be matched in this way."""
    for answer in example.expected:
        where = f"line {example.line}: {answer[:40]!r}"
        if match == "number" and not re.fullmatch(r"-?\d*\.?\d+", answer):
            raise ValueError(f"{where} is no plain number; write it like 1234.5")
        if match == "regex":
            try:
                re.compile(answer)
            except re.error as error:
                raise ValueError(f"{where} is no regular expression: {error}") from None


def _folded(text: str) -> str:
    """Spreadsheets and models differ in case, spaces, apostrophes and the forms of characters."""
    text = unicodedata.normalize("NFKC", _GROUPING.sub(",", text)).casefold()
    return " ".join(text.replace("\u2019", "'").replace("\u2212", "-").split())
