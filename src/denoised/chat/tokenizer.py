"""Tokenises and detokenises. Long text is split, as it can crash llama.cpp's tokeniser."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from denoised.chat.markers import Markers
from denoised.runtime.vocabulary import Vocabulary

# llama.cpp's pattern matching recurses on each character of a run, and can overflow the stack.
_LONGEST_PIECE = 4000
# The last place where a cut changes no token: between two words, else at the start of a line.
_CUTS = (re.compile(r".*[^\W\d_](?= [^\W\d_])", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, template: str = "") -> None:
        self.vocabulary = vocabulary
        # Other user-defined tokens, such as runs of spaces or HTML tags, are ordinary text.
        self._user_defined_markers = {
            text
            for text in vocabulary.user_defined
            if re.fullmatch(r"<.+>|\[.+\]", text) and ("|" in text or text in template)
        }
        self.markers = Markers(
            vocabulary.control | {t: vocabulary.user_defined[t] for t in self._user_defined_markers}
        )
        self.silent = frozenset(self.markers.tokens.values())  # never part of a reply's text

    def encode(self, text: str, *, add_bos: bool = True, at_most: int | None = None) -> list[int]:
        """Tokenises text, with unescaped markers as special tokens. Stops after `at_most`."""
        tokens = list(islice(self._tokens(text), at_most))
        bos = self.vocabulary.bos
        if add_bos and bos is not None and self.vocabulary.adds_bos and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns the text of the tokens, markers included."""
        return b"".join(map(self.vocabulary.piece, tokens)).decode(errors="replace")

    def _tokens(self, text: str) -> Iterator[int]:
        for part in self.markers.split(text):
            if isinstance(part, int):
                yield part
                continue
            unescaped = self.markers.unescape(part)
            # llama.cpp matches user-defined tokens even with `parse_special` off.
            for plain in self.markers.broken_up(unescaped, self._user_defined_markers):
                for piece in _pieces(plain):
                    yield from self.vocabulary.tokenize(piece)


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _LONGEST_PIECE:
        limit = start + _LONGEST_PIECE
        cuts = (cut.match(text, start, limit) for cut in _CUTS)
        end = next((match.end() for match in cuts if match), limit)
        yield text[start:end]
        start = end
    if start < len(text):
        yield text[start:]
