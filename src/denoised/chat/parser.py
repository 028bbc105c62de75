"""From a reply's tokens to its thinking and its answer, as they arrive. Whole replies too."""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from denoised.chat.scanner import scan
from denoised.chat.syntax import Channel, Syntax
from denoised.chat.tokenizer import Tokenizer

# Inside the parser a marker's token is one of these characters, which decoded text cannot hold.
_FIRST_SIGN = 0xDC00
_PROMPT_TAIL = 16


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thought:
    text: str


Piece = Text | Thought


class ReplyParser:
    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: Syntax | None,
        stops: Collection[str] = (),
        prompt: Sequence[int] = (),
    ) -> None:
        """Without a syntax the reply is raw: its markers are text."""
        self._vocabulary = tokenizer.vocabulary
        self._stops = stops
        self._silent = tokenizer.silent if syntax else frozenset()
        syntax = syntax or Syntax()
        tokens = tokenizer.markers.tokens
        own = [marker for marker in syntax.markers if marker in tokens]
        self._signs = {marker: chr(_FIRST_SIGN + index) for index, marker in enumerate(own)}
        self._sign_of_token = {tokens[marker]: sign for marker, sign in self._signs.items()}
        self._without_signs = dict.fromkeys(map(ord, self._signs.values()))
        self._channels = {self._sign(channel.open): channel for channel in syntax.thoughts}
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._unread = ""
        self._held = ""  # the answer's end, while it might be the start of a stop text
        self._skip = ""  # dropped if it comes next
        self._answering = False
        self._pieces: list[Piece] = []
        self.thinking: Channel | None = None
        self.tokens = 0  # read so far; none is read after a stop text
        self.thought_tokens = 0
        self.stopped = False
        self._resume(prompt[-_PROMPT_TAIL:])

    def feed(self, tokens: Sequence[int]) -> list[Piece]:
        for token in tokens:
            if self.stopped:
                break
            was_thinking = self.thinking
            self._unread += self._decode(token)
            while self._advance():
                pass
            self.tokens += 1
            self.thought_tokens += bool(was_thinking or self.thinking)
        return self._take()

    def finish(self) -> list[Piece]:
        """Gives up what was held back in case more came."""
        rest = self._unread + self._utf8.decode(b"", final=True)
        if not self._skip.startswith(rest):
            self._emit(rest)
        if not self.stopped:
            self._add(Text, self._held)
        return self._take()

    def _sign(self, marker: str) -> str:
        """A marker that has a token counts only as that token."""
        return self._signs.get(marker, marker)

    def _decode(self, token: int) -> str:
        if token in self._sign_of_token:
            return self._utf8.decode(b"", final=True) + self._sign_of_token[token]
        return "" if token in self._silent else self._utf8.decode(self._vocabulary.piece(token))

    def _resume(self, tail: Sequence[int]) -> None:
        """A template may have opened the thought itself."""
        text = "".join(map(self._decode, tail))
        self._utf8.reset()
        for sign, channel in self._channels.items():
            _, found, after = text.rpartition(sign)
            if found and channel.label.startswith(after):
                self.thinking, self._skip = channel, channel.label[len(after) :]

    def _advance(self) -> bool:
        """Reads up to the next marker. Returns whether there may be more to read."""
        if self._skip:
            if len(self._unread) < len(self._skip) and self._skip.startswith(self._unread):
                return False
            self._unread, self._skip = self._unread.removeprefix(self._skip), ""
        if channel := self.thinking:
            close = self._sign(channel.close)
            if not self._read_until([close, f"\n{close}"]):
                return False
            self.thinking, self._skip = None, channel.padding
            return True
        # Spelled out in plain tokens, a tag opens a thought only at the very start.
        at_start = not self._answering
        openers = [sign for sign in self._channels if len(sign) == 1 or at_start]
        if opener := self._read_until(openers):
            self.thinking = self._channels[opener]
            self._skip = self.thinking.label
        return opener is not None

    def _read_until(self, wanted: list[str]) -> str | None:
        plain, found, self._unread = scan(self._unread, wanted)
        self._emit(plain)
        return None if self.stopped else found

    def _emit(self, text: str) -> None:
        text = text.translate(self._without_signs)
        if self.thinking:
            self._add(Thought, text)
        elif text and not self.stopped:
            self._answering = self._answering or not text.isspace()
            plain, stop, self._held = scan(self._held + text, self._stops)
            self.stopped = stop is not None
            self._add(Text, plain)

    def _add(self, kind: type[Text | Thought], text: str) -> None:
        if self._pieces and isinstance(last := self._pieces[-1], kind):
            self._pieces[-1] = kind(last.text + text)
        elif text:
            self._pieces.append(kind(text))

    def _take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces
