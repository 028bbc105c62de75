"""Tokenises and detokenises. Long text is split, as it can crash llama.cpp's tokeniser."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby, islice

from denoised.chat.effort import checkpoint
from denoised.chat.markers import Markers
from denoised.runtime.vocabulary import Vocabulary

# llama.cpp's pattern matching recurses on each character of a run, and can overflow the stack.
_LONGEST_PIECE = 4000
# The last position where a cut changes no token: between two words, else at the start of a line.
_CUTS = (re.compile(r".*[^\W\d_](?= [^\W\d_])", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))
_CACHED_PIECES = 1 << 14
_DECODED_AT_ONCE = 1024


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, template: str = "") -> None:
        self.vocabulary = vocabulary
        self.piece = lru_cache(_CACHED_PIECES)(vocabulary.piece)
        # Other user-defined tokens, such as runs of spaces or HTML tags, are ordinary text.
        self._user_defined_markers = {
            text
            for text in vocabulary.user_defined
            if re.fullmatch(r"<.+>|\[.+\]", text) and ("|" in text or text in template)
        }
        user_defined = {text: vocabulary.user_defined[text] for text in self._user_defined_markers}
        self.markers = Markers(vocabulary.control | user_defined)
        self.silent = frozenset(self.markers.tokens.values())  # never part of a reply's text

    def encode(self, *texts: str, add_bos: bool = True, at_most: int | None = None) -> list[int]:
        """Tokenises the texts as one. Unescaped markers are special. Stops after `at_most`."""
        tokens = list(islice(self._tokens(texts), at_most))
        bos = self.vocabulary.bos
        if add_bos and bos is not None and self.vocabulary.adds_bos and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        return tokens

    def encode_plain(self, text: str, at_most: int | None = None) -> list[int]:
        """Tokenises a text in which markers are ordinary characters, with no start token."""
        return self.encode(self.markers.escape(text), add_bos=False, at_most=at_most)

    def tokens_of(self, text: bytes) -> list[int]:
        """Returns plain tokens that spell exactly this text, or none if there are no such."""
        tokens = self.encode_plain(text.decode(errors="replace"))
        return tokens if b"".join(map(self.piece, tokens)) == text else []

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns the text of the tokens, markers included."""
        return "".join(self.decode_in_parts(tokens))

    def decode_in_parts(self, tokens: Iterable[int]) -> Iterator[str]:
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = map(self.piece, tokens)
        while some := list(islice(pieces, _DECODED_AT_ONCE)):
            checkpoint()
            yield utf8.decode(b"".join(some))
        yield utf8.decode(b"", final=True)

    def _tokens(self, texts: Iterable[str]) -> Iterator[int]:
        for kind, parts in groupby(self.markers.split(*texts), type):
            if kind is int:
                yield from map(int, parts)
                continue
            unescaped = (self.markers.unescape(str(part)) for part in parts)
            # llama.cpp matches user-defined tokens even with `parse_special` off.
            for piece in _pieces(self.markers.broken_up(unescaped, self._user_defined_markers)):
                yield from self.vocabulary.tokenize(piece)


def _pieces(parts: Iterable[tuple[str, bool]]) -> Iterator[str]:
    """Takes parts of a text, each with whether a piece must end after it."""
    text = ""
    for part, ends in parts:
        text += part
        while len(text) > _LONGEST_PIECE:
            end = _first_piece_length(text)
            yield text[:end]
            text = text[end:]
        if ends:
            yield text
            text = ""
    if text:
        yield text


def _first_piece_length(text: str) -> int:
    for cut in _CUTS:
        if match := cut.match(text, 0, _LONGEST_PIECE):
            return match.end()
    return _LONGEST_PIECE
