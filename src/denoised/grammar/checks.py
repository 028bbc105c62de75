"""Checks that llguidance accepts a grammar. A byte-level tokeniser stands in for the model's."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from denoised.grammar.wording import reworded

SPECIAL = b"\xff"  # llguidance's prefix for a token that is not text
LIMITS = LLParserLimits(verbose_errors=False)
_MARKERS = 16


def marker_name(index: int) -> str:
    """Names a marker by its index in `Syntax.markers`, so that a grammar suits any vocabulary."""
    return f"<marker{index}>"


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The interface that llguidance expects of a tokeniser."""

    tokens: Sequence[bytes]
    eos_token_id: int
    encode: Callable[[bytes], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)


@cache
def _stand_in() -> LLTokenizer:
    names = ["<end>", *map(marker_name, range(_MARKERS))]
    pieces = [bytes([byte]) for byte in range(256)] + [SPECIAL + name.encode() for name in names]
    tokens = Tokens(tokens=pieces, eos_token_id=256, encode=list)
    return LLTokenizer(TokenizerWrapper(tokens), slices=[])


def fault_of(grammar: str) -> str:
    """Returns the grammar's error, or "" if it compiles and allows a first token."""
    matcher = LLMatcher(_stand_in(), grammar, log_level=0, limits=LIMITS)
    if forced := matcher.compute_ff_tokens():
        matcher.consume_tokens(forced)
    allowed = matcher.compute_bitmask()
    if error := matcher.get_error():
        return reworded(error)
    return "" if any(allowed) else "no text can match it"


def fault_of_part(part: dict[str, Any]) -> str:
    return fault_of(json.dumps({"grammars": [part]}))
