"""From a reply's tokens to its thinking, its answer and its tool calls, as they arrive.

`TokenText` decodes the tokens. This module follows the markers in that text, hands each call to
`CallReader`, and gives everything else to `ParserOutput` as a thought or as the answer.
"""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from denoised.chat.call_reader import CallReader
from denoised.chat.lines import LineLimits, Lines
from denoised.chat.output import CallMode, ParserOutput, ThoughtMode
from denoised.chat.pieces import Piece
from denoised.chat.scanner import Unread
from denoised.chat.signs import Signs, is_sign
from denoised.chat.syntax import Channel, Syntax
from denoised.chat.tagged import Signature
from denoised.chat.token_text import TokenText, Unit, stops_with_markers
from denoised.chat.tokenizer import Tokenizer
from denoised.steps.arrays import Ints

_PROMPT_TAIL = 16  # enough tokens to see whether the template has opened a thought


@dataclass(frozen=True, kw_only=True)
class ParseOptions:
    stops: Collection[str] = ()
    calls: CallMode = "none"
    thoughts: ThoughtMode = "apart"
    verbatim: bool = False  # once the answer has begun, nothing in it is a marker
    in_thought: bool = False  # the prompt ends in the middle of a thought
    tools: Mapping[str, Signature] = field(default_factory=dict)  # by name
    min_tokens: int = 0  # no stop counts in these first tokens
    stop_tokens: Collection[int] = ()
    includes_stop: bool = False  # the answer ends with the stop that ended it
    lines: LineLimits = field(default_factory=LineLimits)


class ReplyParser:
    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: Syntax | None,
        parsing: ParseOptions,
        prompt: Sequence[int] | Ints = (),
        repeated: bytes = b"",
    ) -> None:
        """Without a syntax the reply is raw: its markers are text.

        The reply's tokens start by spelling the prompt's `repeated` end, which is left out.
        """
        if syntax:
            self._silent = tokenizer.silent
            marker_stops = stops_with_markers(parsing.stops, tokenizer, syntax.markers)
        else:
            syntax = Syntax()
            self._silent = frozenset()
            marker_stops = []
        self._vocabulary = tokenizer.vocabulary
        self._parsing = parsing
        self._signs = Signs(syntax.markers, tokenizer.markers.tokens)
        self._text = TokenText(tokenizer, self._silent, marker_stops)
        self._unread = Unread()
        self._output = ParserOutput(
            self._signs,
            stops=parsing.stops,
            includes_stop=parsing.includes_stop,
            calls=parsing.calls,
            thoughts=parsing.thoughts,
            lines=Lines(parsing.lines),
        )
        self._output.may_stop = parsing.min_tokens <= 0
        self._calls: CallReader | None = None
        if syntax.calls and parsing.calls in ("one", "many"):
            self._calls = CallReader(syntax.calls, self._signs, parsing.tools)
        # A grammar allows only the first kind of thought.
        channels = syntax.thoughts[:1] if parsing.verbatim else syntax.thoughts
        self._channels = {self._signs.of(channel.open): channel for channel in channels}
        self._thought: list[str] = []  # the text of the open thought

        self.thinking: Channel | None = None  # the channel of the open thought
        self.has_thought = False  # a thought has been closed, here or at the prompt's end
        self.repeated = repeated  # what the next tokens will still repeat
        self.tokens = 0  # read so far; none is read after a stop
        self.thought_tokens = 0
        self.last_was_text = False  # the last token's own text is a part of the reply's text

        self._read_prompt(tokenizer, map(int, prompt[-_PROMPT_TAIL:]))
        if parsing.in_thought and channels and not self.thinking:
            self.thinking = channels[0]

    @property
    def stopped(self) -> bool:
        return self._output.stopped

    @property
    def stop(self) -> str | None:
        """The stop string that was found."""
        return self._output.stop

    @property
    def lines(self) -> Lines:
        return self._output.lines

    @property
    def calls(self) -> int:
        return self._output.calls

    @property
    def malformed_calls(self) -> int:
        return self._output.malformed_calls

    @property
    def in_answer(self) -> bool:
        return not self.thinking and not self._in_call and self._parsing.calls != "bare"

    @property
    def in_thought(self) -> bool:
        """Whether the parser is past a thought's opening marker and its label."""
        return self.thinking is not None and not self._unread.padding

    @property
    def _in_call(self) -> bool:
        return self._calls is not None and self._calls.is_open

    def fork(self) -> "ReplyParser":
        """Returns a parser in the same state, to read tokens that may still change."""
        other = copy.copy(self)
        other._text = self._text.copy()
        other._unread = copy.copy(self._unread)
        other._output = self._output.copy()
        other._calls = copy.copy(self._calls)
        other._thought = self._thought.copy()
        return other

    def feed(self, tokens: Sequence[int]) -> list[Piece]:
        for token in tokens:
            if self._output.stopped:
                break
            if self.only_repeats(token):
                self.repeated = self.repeated[len(self._vocabulary.piece(token)) :]
                continue
            was_thinking = self.thinking
            was_answer = self.in_answer
            is_padding = self._is_padding(token)
            self._read_token(token)
            self.tokens += 1
            self._output.may_stop = self.tokens >= self._parsing.min_tokens
            is_thought = bool(was_thinking or self.thinking)
            if is_thought:
                self.thought_tokens += 1
            if is_thought or is_padding:
                self.last_was_text = self._parsing.thoughts == "inline"
            else:
                self.last_was_text = was_answer and self.in_answer and token not in self._silent
        return self._output.take()

    def only_repeats(self, token: int) -> bool:
        return bool(self.repeated) and len(self._vocabulary.piece(token)) <= len(self.repeated)

    def finish(self, *, cut_off: bool = False) -> list[Piece]:
        """Returns what was held back in case more came. A call that was cut off is dropped."""
        self._read_rest(cut_off=cut_off)
        has_answer = self._output.is_answering or self.calls or self.stopped
        if self.thinking and not cut_off and not has_answer:
            self._answer_with_thought(self.thinking)
        self._output.finish(cut_off=cut_off)
        return self._output.take()

    def _read_prompt(self, tokenizer: Tokenizer, tail: Iterable[int]) -> None:
        """Starts where the prompt ends, as its template may have opened or closed a thought."""
        reader = TokenText(tokenizer, self._silent)
        text = ""
        for token in tail:
            units, _ = reader.feed(token)
            text += "".join(map(self._signed, units))
        for opening, channel in self._channels.items():
            if text.rstrip().endswith(self._signs.of(channel.close)):
                self.has_thought = True
            _, found, after = text.rpartition(opening)
            if found and channel.label.startswith(after):
                self._open_thought(channel)
                self._unread.padding = channel.label.removeprefix(after)

    def _is_padding(self, token: int) -> bool:
        padding = self._unread.padding
        return bool(padding) and padding.startswith(self._vocabulary.spelling(token))

    def _read_token(self, token: int) -> None:
        may_stop = self._output.may_stop
        if may_stop and token in self._parsing.stop_tokens:
            spelling = "" if token in self._silent else self._vocabulary.spelling(token)
            self._read_rest(cut_off=False)
            self._output.stop_at(None, spelling)
            return
        units, stop = self._text.feed(token, may_stop=may_stop, skip=len(self.repeated))
        self.repeated = b""
        self._read_units(units)
        if stop:
            self._read_rest(cut_off=False)
            self._output.stop_at(stop, spelling=stop)

    def _read_rest(self, *, cut_off: bool) -> None:
        """Reads the text that was held back, as no more will follow it."""
        self._read_units(self._text.flush())
        calls = self._calls
        while calls and calls.is_open:
            if cut_off and not calls.may_be_prose:
                self._unread.take()
                return
            calls.end_with_reply(self._unread, self._output)
            self._read()
        rest = self._unread.take()
        is_cut_marker = cut_off and calls and calls.may_open(rest)
        if not is_cut_marker and not self._unread.padding.startswith(rest):
            self._emit(rest)

    def _answer_with_thought(self, channel: Channel) -> None:
        """DiffusionGemma can answer inside a thought, and end its reply without closing that."""
        text = "".join(self._thought)
        self._close_thought(channel)
        for opening in self._channels:
            text = text.replace(opening, "")
        self._read_units([text])
        self._read_rest(cut_off=False)

    def _signed(self, unit: Unit) -> str:
        if isinstance(unit, str):
            return unit
        if sign := self._signs.of_token.get(unit):
            return sign
        # In an argument, any other special token is a part of the value.
        return self._vocabulary.spelling(unit) if self._in_call else ""

    def _read_units(self, units: Iterable[Unit]) -> None:
        for unit in units:
            self._unread.text += self._signed(unit)
            self._read()

    def _read(self) -> None:
        while not self._output.stopped and self._advance():
            pass

    def _advance(self) -> bool:
        """Reads up to the next marker. Returns whether there may be more to read."""
        unread = self._unread
        calls = self._calls
        if unread.padding and not unread.drop_padding():
            return False
        if calls and calls.is_open:
            return calls.advance(unread, self._output)
        plain, found = unread.read_to(self._markers_ahead())
        self._emit(plain)
        if found is None or self._output.stopped:
            return False
        if self.thinking:
            self._close_thought(self.thinking)
        elif found in self._channels:
            self._open_thought(self._channels[found])
        marker = found.lstrip("\n")
        if calls and marker == calls.opening:
            calls.open()
            unread.padding = ""
        elif calls and marker == calls.before_name:
            return calls.open_unmarked(found, unread, self._output)
        return True

    def _markers_ahead(self) -> list[str]:
        """Returns the markers that would mean something if they came next."""
        is_answering = self._output.is_answering
        if self._parsing.verbatim and is_answering:
            return []
        openings = []
        others = []
        if self.thinking:
            others.append(self._signs.of(self.thinking.close))
        else:
            # A tag that is spelled out in plain tokens opens a thought only at the very start.
            openings = [marker for marker in self._channels if not is_answering or is_sign(marker)]
        if calls := self._calls:
            if not self.thinking or is_sign(calls.opening):
                others.append(calls.opening)
            if calls.before_name and not self.thinking and not self._parsing.verbatim:
                others.append(calls.before_name)
        # The line break before one of these markers belongs to it.
        return openings + others + [f"\n{marker}" for marker in others]

    def _open_thought(self, channel: Channel) -> None:
        self.thinking = channel
        self._thought = []
        self._unread.padding = channel.label
        self._output.open_thought(channel)

    def _close_thought(self, channel: Channel) -> None:
        self.thinking = None
        self.has_thought = True
        self._unread.padding = channel.padding
        self._output.close_thought(channel)

    def _emit(self, signed: str) -> None:
        if self.thinking:
            self._thought.append(signed)
            self._output.add_thought(signed)
        else:
            self._output.add_answer(signed)
