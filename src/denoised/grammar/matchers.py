"""llguidance's matchers over the model's own vocabulary, for the engine's process."""

from collections.abc import Callable, Collection
from functools import lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from denoised.chat.syntax import Syntax
from denoised.chat.tokenizer import Tokenizer
from denoised.decoding.task import Traits
from denoised.errors import InvalidRequest
from denoised.grammar.checks import LIMITS, SPECIAL, Tokens, marker_name

_KEPT_MATCHERS = 8


class GrammarMatcher:
    """A `Matcher` that allows the texts of a grammar."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    @property
    def complete(self) -> bool:
        self._check()
        return self._matcher.is_stopped()

    def accept(self, token: int) -> bool:
        accepted = self._matcher.try_consume_tokens([token]) == 1
        self._check()  # a grammar that has hit its limits rejects every token
        return accepted

    def take_forced(self, most: int) -> list[int]:
        tokens = self._matcher.compute_ff_tokens()[:most]
        if tokens:
            self._matcher.consume_tokens(tokens)
        self._check()
        return tokens

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").astype(np.bool_)

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._size)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequest(
                "the schema or grammar led to a dead end, or is too complex to follow",
                detail=self._matcher.get_error().partition("\n")[0][:300],
            )


class Matchers:
    """Indexes the vocabulary once, and keeps the last few grammars compiled."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax, traits: Traits) -> None:
        pieces = _pieces(tokenizer, syntax, {*traits.end_tokens, traits.mask_token} - {-1})
        ends = sorted(traits.end_tokens)
        tokens = Tokens(tokens=pieces, eos_token_id=ends[0], encode=_encoder(tokenizer, pieces))
        index = LLTokenizer(TokenizerWrapper(tokens), eos_token=ends)
        new_matcher = partial(LLMatcher, index, log_level=0, limits=LIMITS)
        self._compiled = lru_cache(_KEPT_MATCHERS)(new_matcher)
        self._size = traits.vocabulary_size

    def matcher(self, grammar: str) -> GrammarMatcher:
        return GrammarMatcher(self._compiled(grammar).deep_copy(), self._size)


def _pieces(tokenizer: Tokenizer, syntax: Syntax, never_text: Collection[int]) -> list[bytes]:
    pieces = list(map(tokenizer.vocabulary.piece, range(tokenizer.vocabulary.size)))
    for token in {*tokenizer.silent, *never_text}:
        pieces[token] = SPECIAL + f"<token{token}>".encode()
    for index, marker in enumerate(syntax.markers):
        if marker in tokenizer.markers.tokens:
            pieces[tokenizer.markers.tokens[marker]] = SPECIAL + marker_name(index).encode()
    return pieces


def _encoder(tokenizer: Tokenizer, pieces: list[bytes]) -> Callable[[bytes], list[int]]:
    of_byte = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def encode(data: bytes) -> list[int]:
        tokens = tokenizer.encode_plain(data.decode())
        if b"".join(pieces[token] for token in tokens) == data:
            return tokens
        return [of_byte[byte] for byte in data]  # the tokeniser added or changed a character

    return encode
