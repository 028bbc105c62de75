"""From a reply's tokens to its thinking, its answer and its tool calls, as they arrive."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from denoised.chat.calls import ToolCall, read_json_call
from denoised.chat.pieces import Piece, Text, Thought, add_piece
from denoised.chat.scanner import Scanner, scan
from denoised.chat.syntax import THINK_TAGS, CallForm, Channel, Syntax
from denoised.chat.tagged import Signature, read_tagged_call
from denoised.chat.token_text import TokenText, Unit
from denoised.chat.tokenizer import Tokenizer
from denoised.steps.arrays import Ints

# Inside the parser a marker's token is one of these characters, which decoded text cannot hold.
_FIRST_SIGN = 0xDC00
_PROMPT_TAIL = 16  # enough to see whether the template has opened a thought


@dataclass(frozen=True, kw_only=True)
class ParseOptions:
    stops: Collection[str] = ()
    calls: Literal["none", "one", "many", "bare"] = "none"  # a bare call is the whole answer
    thoughts: Literal["apart", "inline", "both", "hidden"] = "apart"
    verbatim: bool = False  # once the answer has begun, nothing in it is a marker
    in_thought: bool = False  # the prompt ends in the middle of one
    tools: Mapping[str, Signature] = field(default_factory=dict)  # by name
    min_tokens: int = 0  # no stop counts in these first tokens
    stop_tokens: Collection[int] = ()
    includes_stop: bool = False  # the answer ends with the stop that ended it


@dataclass(frozen=True)
class _Unmarked:
    """What is known of a call that came without its opening marker."""

    line_break: str  # before it, which is text again if it turns out to be no call
    starts_line: bool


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
        marker_stops = _with_markers(parsing.stops, tokenizer, syntax) if syntax else []
        self._text = TokenText(tokenizer, self._silent, marker_stops)
        self._stops = Scanner(parsing.stops)
        syntax, tokens = syntax or Syntax(), tokenizer.markers.tokens
        own = [marker for marker in syntax.markers if marker in tokens]
        self._signs = {marker: chr(_FIRST_SIGN + index) for index, marker in enumerate(own)}
        self._sign_of_token = {tokens[marker]: sign for marker, sign in self._signs.items()}
        self._without_signs = dict.fromkeys(map(ord, self._signs.values()))
        # A grammar allows only the first kind of thought.
        thoughts = syntax.thoughts[:1] if parsing.verbatim else syntax.thoughts
        self._channels = {self._sign(channel.open): channel for channel in thoughts}
        self._form = syntax.calls if parsing.calls in ("one", "many") else None
        self._unread = ""
        self._skip = ""  # dropped if it comes next
        self._thought: list[str] = []  # the text of the one that is open
        self._call: str | None = None  # the text of the call that is open
        self._unmarked: _Unmarked | None = None
        self._bare_call = ""
        self._answering = False
        self._pieces: list[Piece] = []
        self.thinking: Channel | None = None
        self.tokens = 0  # read so far; none is read once it has stopped
        self.thought_tokens = 0
        self.last_was_text = False  # the last token's own text is in the reply's
        self.calls = 0
        self.malformed_calls = 0
        self.has_thought = False  # and closed the thought, here or at the prompt's end
        self.stopped = False
        self.stop: str | None = None  # the stop text that was found
        self._resume(tokenizer, map(int, prompt[-_PROMPT_TAIL:]))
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
        other._text = self._text.copy()
        other._stops = self._stops.copy()
        other._thought = self._thought.copy()
        other._pieces = []
        return other

    def feed(self, tokens: Sequence[int]) -> list[Piece]:
        for token in tokens:
            if self.stopped:
                break
            was_thinking, was_answer = self.thinking, self.in_answer
            is_padding = self._is_padding(token)
            self._read_token(token)
            self.tokens += 1
            is_thought = bool(was_thinking or self.thinking)
            self.thought_tokens += is_thought
            is_answer = was_answer and self.in_answer and token not in self._silent
            is_inline = self._parsing.thoughts == "inline" and (is_thought or is_padding)
            self.last_was_text = is_inline or (is_answer and not is_padding)
        return self._take()

    def finish(self, *, cut_off: bool = False) -> list[Piece]:
        """Gives up what was held back in case more came. A call that was cut off is dropped."""
        self._read_rest(cut_off=cut_off)
        has_answer = self._answering or self.calls or self.stopped
        if self.thinking and not cut_off and not has_answer:
            self._answer_with_thought(self.thinking)
        if (
            self._bare_call
            and not cut_off
            and not self._add_call(read_json_call(self._bare_call, '"'))
        ):
            self._add(Text, self._bare_call)
        if not self.stopped:
            self._add(Text, self._stops.flush())
        return self._take()

    def _is_padding(self, token: int) -> bool:
        return bool(self._skip) and self._skip.startswith(self._vocabulary.spelling(token))

    def _read_token(self, token: int) -> None:
        may_stop = self.tokens >= self._parsing.min_tokens
        if may_stop and token in self._parsing.stop_tokens:
            self._stop_at(None, "" if token in self._silent else self._vocabulary.spelling(token))
            return
        units, stop = self._text.feed(token, may_stop=may_stop)
        self._read_units(units)
        if stop:
            self._stop_at(stop, stop)

    def _stop_at(self, stop: str | None, spelling: str) -> None:
        self._read_rest(cut_off=False)
        if not self.stopped:
            self._add(Text, self._stops.flush() + (spelling if self._parsing.includes_stop else ""))
            self.stopped, self.stop = True, stop

    def _read_rest(self, *, cut_off: bool) -> None:
        self._read_units(self._text.flush())
        while self._form and self._call is not None:
            if cut_off and (not self._unmarked or self._unmarked.starts_line):
                break
            self._call, self._unread = self._call + self._unread, ""
            self._end_call(self._form, "")
            self._read()
        rest, self._unread = self._unread if self._call is None else "", ""
        if not self._skip.startswith(rest) and not (cut_off and self._may_open_call(rest)):
            self._emit(rest)

    def _answer_with_thought(self, channel: Channel) -> None:
        """DiffusionGemma can answer inside a thought, and end its reply without closing that."""
        text = "".join(self._thought)
        self._close_thought(channel)
        for opening in self._channels:
            text = text.replace(opening, "")
        self._read_units([text])
        self._read_rest(cut_off=False)

    def _may_open_call(self, text: str) -> bool:
        return bool(self._form and self._form.open.startswith(text.lstrip("\n")) and text.strip())

    def _sign(self, marker: str) -> str:
        """A marker that has a token counts only as that token."""
        return self._signs.get(marker, marker)

    def _signed(self, unit: Unit) -> str:
        if isinstance(unit, str):
            return unit
        if unit in self._sign_of_token:
            return self._sign_of_token[unit]
        # In an argument, any other special token is part of the value.
        return "" if self._call is None else self._vocabulary.spelling(unit)

    def _resume(self, tokenizer: Tokenizer, tail: Iterable[int]) -> None:
        """A template may have opened the thought itself."""
        reader = TokenText(tokenizer, self._silent)
        text = "".join(self._signed(unit) for token in tail for unit in reader.feed(token)[0])
        for sign, channel in self._channels.items():
            self.has_thought |= text.rstrip().endswith(self._sign(channel.close))
            _, found, after = text.rpartition(sign)
            if found and channel.label.startswith(after):
                self._open_thought(channel)
                self._skip = channel.label[len(after) :]

    def _read_units(self, units: Iterable[Unit]) -> None:
        for unit in units:
            self._unread += self._signed(unit)
            self._read()

    def _read(self) -> None:
        while not self.stopped and self._advance():
            pass

    def _advance(self) -> bool:
        """Reads up to the next marker. Returns whether there may be more to read."""
        if self._skip and not self._drop_padding():
            return False
        if self._form and self._call is not None:
            return self._advance_in_call(self._form, self._call)
        wanted = self._wanted()
        # The line break before a marker belongs to it.
        broken = [f"\n{each}" for each in wanted if each not in self._channels]
        plain, found, self._unread = scan(self._unread, wanted + broken)
        self._emit(plain)
        if found is None or self.stopped:
            return False
        marker = found.lstrip("\n")
        if self.thinking:
            self._close_thought(self.thinking)
        elif found in self._channels:
            self._open_thought(self._channels[found])
        if self._form and marker == self._sign(self._form.open):
            self._call, self._skip = "", ""
        elif self._form and marker == self._form.before_name:
            return self._open_unmarked(self._form, found)
        return True

    def _wanted(self) -> list[str]:
        if self._parsing.verbatim and self._answering:
            return []
        if self.thinking:
            wanted = [self._sign(self.thinking.close)]
        else:  # spelled out in plain tokens, a tag opens a thought only at the very start
            wanted = [sign for sign in self._channels if len(sign) == 1 or not self._answering]
        if not self._form:
            return wanted
        call_open = self._sign(self._form.open)
        if len(call_open) == 1 or not self.thinking:
            wanted.append(call_open)
        if self._form.before_name and not self.thinking and not self._parsing.verbatim:
            wanted.append(self._form.before_name)
        return wanted

    def _drop_padding(self) -> bool:
        """Returns False while what has come may be only its start."""
        if len(self._unread) < len(self._skip) and self._skip.startswith(self._unread):
            return False
        if self._skip.isspace() and not self._unread.startswith(self._skip):
            self._skip = "\n"  # a model may write one line break where its template has two
        self._unread, self._skip = self._unread.removeprefix(self._skip), ""
        return True

    def _open_unmarked(self, form: CallForm, found: str) -> bool:
        """What starts like a call may be one if a tool's name follows."""
        headings = [name + end for name in self._parsing.tools for end in form.after_name]
        if any(map(self._unread.startswith, headings)):
            line_break = found.removesuffix(form.before_name)
            self._unmarked = _Unmarked(line_break, bool(line_break) or not self._answering)
            self._call = form.before_name
        elif any(heading.startswith(self._unread) for heading in headings):
            self._unread = found + self._unread
            return False
        else:
            self._emit(found)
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
        unmarked, self._unmarked = self._unmarked, None
        if not (call := self._read_call(form, text)):
            # If a string was never closed, the markers that it seemed to hold were real.
            first, found, rest = scan(text, self._call_ends(form))
            if found:
                text, end, self._unread = first, found, rest + end + self._unread
                call = self._read_call(form, text)
        # With neither marker, a call in the middle of a line may only be talk of one.
        is_closed = end == self._sign(form.close)
        if unmarked and not (call and (is_closed or unmarked.starts_line)):
            self._emit(unmarked.line_break + text)
        elif self._add_call(call):
            self._skip = "\n"
        else:
            self._emit(text)
        if end == self._sign(form.open):
            self._unread = end + self._unread

    def _read_call(self, form: CallForm, text: str) -> ToolCall | None:
        spelled = {
            ord(sign): marker for marker, sign in self._signs.items() if marker != form.quote
        }
        text = text.translate(spelled)
        tagged = read_tagged_call(text, self._parsing.tools) if form.tagged else None
        return tagged or form.read(text, self._sign(form.quote))

    def _add_call(self, call: ToolCall | None) -> bool:
        if call:
            self._add(Text, self._stops.flush())
            self._pieces.append(call)
            self.calls += 1
            self.stopped = self._parsing.calls == "one"
        else:
            self.malformed_calls += 1
        return call is not None

    def _open_thought(self, channel: Channel) -> None:
        self.thinking, self._skip, self._thought = channel, channel.label, []
        inline = {"inline": channel.open + channel.label, "both": THINK_TAGS.open}
        self._add(Text, inline.get(self._parsing.thoughts, ""))

    def _close_thought(self, channel: Channel) -> None:
        self.thinking, self._skip, self.has_thought = None, channel.padding, True
        inline = {"inline": channel.close + channel.padding, "both": THINK_TAGS.close}
        self._add(Text, inline.get(self._parsing.thoughts, ""))

    def _emit(self, signed: str) -> None:
        text, parsing = signed.translate(self._without_signs), self._parsing
        if self.thinking:
            self._thought.append(signed)
            self._add(Thought, text if parsing.thoughts in ("apart", "both") else "")
            self._add(Text, text if parsing.thoughts in ("inline", "both") else "")
        elif text and not self.stopped:
            self._answering = self._answering or not text.isspace()
            if parsing.calls == "bare":
                self._bare_call += text
                return
            if self.tokens >= parsing.min_tokens:
                text, self.stop = self._stops.feed(text)
            self.stopped = self.stop is not None
            self._add(Text, text + self.stop if self.stop and parsing.includes_stop else text)

    def _add(self, kind: type[Text | Thought], text: str) -> None:
        add_piece(self._pieces, kind(text))

    def _take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces


def _with_markers(stops: Iterable[str], tokenizer: Tokenizer, syntax: Syntax) -> list[str]:
    """Returns the stop strings that spell a special token, or a tag of the syntax."""
    tags = [marker for marker in syntax.markers if len(marker) > 1]
    return [
        stop
        for stop in stops
        if any(tag in stop for tag in tags)
        or any(isinstance(unit, int) for unit in tokenizer.markers.split(stop))
    ]
