"""From a reply's tokens to its text, as they arrive. Whole replies take the same path."""

import codecs
from collections.abc import Collection
from dataclasses import dataclass

from denoised.chat.scanner import scan
from denoised.chat.tokenizer import Tokenizer


@dataclass(frozen=True)
class Text:
    text: str


Piece = Text


class ReplyParser:
    def __init__(self, tokenizer: Tokenizer, stops: Collection[str] = ()) -> None:
        self._vocabulary = tokenizer.vocabulary
        self._control = set(self._vocabulary.control.values())
        self._stops = stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.tokens = 0  # read so far; none is read after a stop text
        self.stopped = False

    def feed(self, tokens: list[int]) -> list[Piece]:
        text = ""
        for token in tokens:
            if self.stopped:
                break
            self.tokens += 1
            if token not in self._control:
                text += self._until_stop(self._utf8.decode(self._vocabulary.piece(token)))
        return [Text(text)] if text else []

    def finish(self) -> list[Piece]:
        """Gives up what was held back in case more came."""
        text = "" if self.stopped else self._until_stop(self._utf8.decode(b"", final=True))
        text += "" if self.stopped else self._held
        return [Text(text)] if text else []

    def _until_stop(self, text: str) -> str:
        plain, stop, self._held = scan(self._held + text, self._stops)
        self.stopped = stop is not None
        return plain
