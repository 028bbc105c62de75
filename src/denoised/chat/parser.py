"""From a reply's tokens to its thinking, its answer and its tool calls, as they arrive."""

import codecs
import copy
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from denoised.chat.calls import ToolCall, read_json_call, read_tagged_call
from denoised.chat.scanner import scan
from denoised.chat.syntax import THINK_TAGS, CallForm, Channel, Syntax
from denoised.chat.tokenizer import Tokenizer
from denoised.steps import Ints

# Inside the parser a marker's token is one of these characters, which decoded text cannot hold.
_FIRST_SIGN = 0xDC00
_PROMPT_TAIL = 16  # enough to see whether the template has opened a thought


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


Piece = Text | Thought | ToolCall


def add_piece(pieces: list[Piece], piece: Piece) -> None:
    """Text joins the last piece, if that is of its kind."""
    if isinstance(piece, ToolCall):
        pieces.append(piece)
    elif pieces and isinstance(last := pieces[-1], type(piece)):
        pieces[-1] = type(piece)(last.text + piece.text)
    elif piece.text:
        pieces.append(piece)


@dataclass(frozen=True)
class ParseOptions:
    stops: Collection[str] = ()
    calls: Literal["none", "one", "many", "bare"] = "none"  # a bare call is the whole answer
    thoughts: Literal["apart", "inline", "both"] = "apart"
    verbatim: bool = False  # once the answer has begun, nothing in it is a marker
    in_thought: bool = False  # the prompt ends in the middle of one
    text_parameters: Collection[tuple[str, str]] = ()  # by tool and name, where calls are tagged
    min_tokens: int = 0  # no stop text counts in these first tokens


class ReplyParser:
    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: Syntax | None,
        parsing: ParseOptions,
        prompt: Sequence[int] | Ints = (),
    ) -> None:
        """Without a syntax the reply is raw: its markers are text."""
        self._vocabulary = tokenizer.vocabulary
        self._parsing = parsing
        self._silent = tokenizer.silent if syntax else frozenset()
        syntax, tokens = syntax or Syntax(), tokenizer.markers.tokens
        own = [marker for marker in syntax.markers if marker in tokens]
        self._signs = {marker: chr(_FIRST_SIGN + index) for index, marker in enumerate(own)}
        self._sign_of_token = {tokens[marker]: sign for marker, sign in self._signs.items()}
        self._without_signs = dict.fromkeys(map(ord, self._signs.values()))
        # A grammar allows only the first kind of thought.
        thoughts = syntax.thoughts[:1] if parsing.verbatim else syntax.thoughts
        self._channels = {self._sign(channel.open): channel for channel in thoughts}
        self._form = syntax.calls if parsing.calls in ("one", "many") else None
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._unread = ""
        self._held = ""  # the answer's end, while it might be the start of a stop text
        self._skip = ""  # dropped if it comes next
        self._call: str | None = None  # the text of the call that is open
        self._bare_call = ""
        self._answering = False
        self._pieces: list[Piece] = []
        self.thinking: Channel | None = None
        self.tokens = 0  # read so far; none is read once it has stopped
        self.thought_tokens = 0
        self.calls = 0
        self.malformed_calls = 0
        self.has_thought = False  # and closed the thought, here or at the prompt's end
        self.stopped = False
        self.stop: str | None = None  # the stop text that was found
        self._resume(map(int, prompt[-_PROMPT_TAIL:]))
        if parsing.in_thought and thoughts and not self.thinking:
            self.thinking = thoughts[0]

    @property
    def in_answer(self) -> bool:
        return not self.thinking and self._call is None and self._parsing.calls != "bare"

    @property
    def in_thought(self) -> bool:
        """Past the marker that opens it, and past its label."""
        return self.thinking is not None and not self._skip

    def fork(self) -> "ReplyParser":
        """A parser in the same state, to read what may not last."""
        other = copy.copy(self)
        other._utf8, other._pieces = copy.copy(self._utf8), []
        return other

    def feed(self, tokens: Sequence[int]) -> list[Piece]:
        for token in tokens:
            if self.stopped:
                break
            was_thinking = self.thinking
            self._unread += self._decode(token)
            self._read()
            self.tokens += 1
            self.thought_tokens += bool(was_thinking or self.thinking)
        return self._take()

    def finish(self, *, cut_off: bool = False) -> list[Piece]:
        """Gives up what was held back in case more came. A call that was cut off is dropped."""
        self._unread += self._utf8.decode(b"", final=True)
        while self._form and self._call is not None and not cut_off:
            self._call, self._unread = self._call + self._unread, ""
            self._end_call(self._form, "")
            self._read()
        rest = self._unread if self._call is None else ""
        if not self._skip.startswith(rest) and not (cut_off and self._may_open_call(rest)):
            self._emit(rest)
        if (
            self._bare_call
            and not cut_off
            and not self._add_call(read_json_call(self._bare_call, '"'))
        ):
            self._add(Text, self._bare_call)
        if not self.stopped:
            self._add(Text, self._held)
        return self._take()

    def _may_open_call(self, text: str) -> bool:
        return bool(self._form and self._form.open.startswith(text.lstrip("\n")) and text.strip())

    def _sign(self, marker: str) -> str:
        """A marker that has a token counts only as that token."""
        return self._signs.get(marker, marker)

    def _decode(self, token: int) -> str:
        if token in self._sign_of_token:
            return self._utf8.decode(b"", final=True) + self._sign_of_token[token]
        if token in self._silent and self._call is None:  # in an argument, it is part of the value
            return ""
        return self._utf8.decode(self._vocabulary.piece(token))

    def _resume(self, tail: Iterable[int]) -> None:
        """A template may have opened the thought itself."""
        text = "".join(map(self._decode, tail))
        self._utf8.reset()
        for sign, channel in self._channels.items():
            self.has_thought |= text.rstrip().endswith(self._sign(channel.close))
            _, found, after = text.rpartition(sign)
            if found and channel.label.startswith(after):
                self._open_thought(channel)
                self._skip = channel.label[len(after) :]

    def _read(self) -> None:
        while not self.stopped and self._advance():
            pass

    def _advance(self) -> bool:
        """Reads up to the next marker. Returns whether there may be more to read."""
        if self._skip:
            if len(self._unread) < len(self._skip) and self._skip.startswith(self._unread):
                return False
            self._unread, self._skip = self._unread.removeprefix(self._skip), ""
        if self._form and self._call is not None:
            return self._advance_in_call(self._form, self._call)
        if self.thinking:
            wanted = [self._sign(self.thinking.close)]
        else:  # spelled out in plain tokens, a tag opens a thought only at the very start
            wanted = [sign for sign in self._channels if len(sign) == 1 or not self._answering]
        call_open = self._sign(self._form.open) if self._form else ""
        if len(call_open) == 1 or (call_open and not self.thinking):
            wanted.append(call_open)
        if self._parsing.verbatim and self._answering:
            wanted = []
        # The line break before a marker belongs to it.
        broken = [f"\n{each}" for each in wanted if each not in self._channels]
        plain, found, self._unread = scan(self._unread, wanted + broken)
        self._emit(plain)
        if found is None or self.stopped:
            return False
        if self.thinking:
            self._close_thought(self.thinking)
        elif found in self._channels:
            self._open_thought(self._channels[found])
        if found.lstrip("\n") == call_open:
            self._add(Text, self._held)
            self._call, self._held, self._skip = "", "", ""
        return True

    def _advance_in_call(self, form: CallForm, so_far: str) -> bool:
        plain, found, self._unread = scan(self._unread, self._call_ends(form))
        self._call = so_far + plain
        if found and form.inside_string(self._call, self._sign(form.quote)):
            self._call += found
        elif found:
            self._end_call(form, found)
        return found is not None

    def _call_ends(self, form: CallForm) -> list[str]:
        """A call whose closing marker is missing ends where the next one opens."""
        return [self._sign(form.close), self._sign(form.open)]

    def _end_call(self, form: CallForm, end: str) -> None:
        text, self._call = self._call or "", None
        if not (call := self._read_call(form, text)):
            # If a string was never closed, the markers that it seemed to hold were real.
            first, found, rest = scan(text, self._call_ends(form))
            if found:
                text, end, self._unread = first, found, rest + end + self._unread
                call = self._read_call(form, text)
        if not self._add_call(call):
            self._emit(text)
        if end == self._sign(form.open):
            self._unread = end + self._unread

    def _read_call(self, form: CallForm, text: str) -> ToolCall | None:
        spelled = {
            ord(sign): marker for marker, sign in self._signs.items() if marker != form.quote
        }
        text, texts = text.translate(spelled), self._parsing.text_parameters
        tagged = read_tagged_call(text, lambda *key: key in texts) if form.tagged else None
        return tagged or form.read(text, self._sign(form.quote))

    def _add_call(self, call: ToolCall | None) -> bool:
        if call:
            self._pieces.append(call)
            self.calls += 1
            self.stopped = self._parsing.calls == "one"
        else:
            self.malformed_calls += 1
        return call is not None

    def _open_thought(self, channel: Channel) -> None:
        self.thinking, self._skip = channel, channel.label
        inline = {"apart": "", "inline": channel.open + channel.label, "both": THINK_TAGS.open}
        self._add(Text, inline[self._parsing.thoughts])

    def _close_thought(self, channel: Channel) -> None:
        self.thinking, self._skip, self.has_thought = None, channel.padding, True
        inline = {"apart": "", "inline": channel.close + channel.padding, "both": THINK_TAGS.close}
        self._add(Text, inline[self._parsing.thoughts])

    def _emit(self, text: str) -> None:
        text = text.translate(self._without_signs)
        if self.thinking:
            self._add(Thought, text if self._parsing.thoughts != "inline" else "")
            self._add(Text, text if self._parsing.thoughts != "apart" else "")
        elif text and not self.stopped:
            self._answering = self._answering or not text.isspace()
            if self._parsing.calls == "bare":
                self._bare_call += text
                return
            stops = self._parsing.stops if self.tokens >= self._parsing.min_tokens else ()
            plain, self.stop, self._held = scan(self._held + text, stops)
            self.stopped = self.stop is not None
            self._add(Text, plain)

    def _add(self, kind: type[Text | Thought], text: str) -> None:
        add_piece(self._pieces, kind(text))

    def _take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces
