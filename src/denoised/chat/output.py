"""Collects the pieces that the parser finds, and ends the answer at a stop string."""

import copy
from collections.abc import Collection
from typing import Literal

from denoised.chat.calls import ToolCall, read_json_call
from denoised.chat.lines import Lines
from denoised.chat.pieces import Piece, Text, Thought, add_piece
from denoised.chat.scanner import Scanner
from denoised.chat.signs import Signs
from denoised.chat.syntax import THINK_TAGS, Channel

CallMode = Literal["none", "one", "many", "bare"]  # a bare call is the whole answer
ThoughtMode = Literal["apart", "inline", "both", "hidden"]


class ParserOutput:
    def __init__(
        self,
        signs: Signs,
        *,
        stops: Collection[str],
        includes_stop: bool,
        calls: CallMode,
        thoughts: ThoughtMode,
        lines: Lines,
    ) -> None:
        self.lines = lines
        self._signs = signs
        self._stops = Scanner(stops)
        self._includes_stop = includes_stop
        self._call_mode = calls
        self._thought_mode = thoughts
        self._pieces: list[Piece] = []
        self._bare_call = ""
        self.may_stop = True  # whether stop strings count yet
        self.is_answering = False  # the answer has more than white space
        self.stopped = False
        self.stop: str | None = None  # the stop string that was found
        self.calls = 0
        self.malformed_calls = 0

    def copy(self) -> "ParserOutput":
        """Returns an output in the same state, without the pieces that wait to be taken."""
        other = copy.copy(self)
        other._stops = self._stops.copy()
        other.lines = copy.copy(self.lines)
        other._pieces = []
        return other

    def take(self) -> list[Piece]:
        pieces = self._pieces
        self._pieces = []
        return pieces

    def open_thought(self, channel: Channel) -> None:
        if self._thought_mode == "inline":
            self._add_text(channel.open + channel.label)
        elif self._thought_mode == "both":
            self._add_text(THINK_TAGS.open)

    def add_thought(self, signed: str) -> None:
        text = self._signs.removed(signed)
        if self._thought_mode in ("apart", "both"):
            add_piece(self._pieces, Thought(text))
        if self._thought_mode in ("inline", "both"):
            self._add_text(text)

    def close_thought(self, channel: Channel) -> None:
        if self._thought_mode == "inline":
            self._add_text(channel.close + channel.padding)
        elif self._thought_mode == "both":
            self._add_text(THINK_TAGS.close)

    def add_answer(self, signed: str) -> None:
        text = self._signs.removed(signed)
        if not text or self.stopped:
            return
        if not text.isspace():
            self.is_answering = True
        if self._call_mode == "bare":
            self._bare_call += text
            return
        self._add_up_to_stop(self.lines.feed(text))
        if self.lines.end:
            self.stop_at(None, spelling="")

    def add_call(self, call: ToolCall) -> None:
        self._flush()
        self._pieces.append(call)
        self.calls += 1
        if self._call_mode == "one":
            self.stopped = True

    def add_malformed_call(self, signed: str) -> None:
        """The text of a call that cannot be parsed becomes a part of the answer."""
        self.malformed_calls += 1
        self.add_answer(signed)

    def stop_at(self, stop: str | None, spelling: str) -> None:
        """Ends the answer at a stop that the parser has found among the tokens."""
        self._flush()
        if not self.stopped:
            self._end(stop, spelling)

    def finish(self, *, cut_off: bool) -> None:
        """Adds what was held back: a bare call, or text that might have begun a stop string."""
        if self._bare_call and not cut_off:
            if call := read_json_call(self._bare_call, '"'):
                self.add_call(call)
            else:
                self.malformed_calls += 1
                self._add_text(self._bare_call)
        self._flush()

    def _add_up_to_stop(self, text: str) -> None:
        if not self.may_stop:
            self._add_text(text)
            return
        plain, stop = self._stops.feed(text)
        self._add_text(plain)
        if stop is not None:
            self._end(stop, spelling=stop)

    def _flush(self) -> None:
        if not self.stopped and (held := self.lines.flush()):
            self._add_up_to_stop(held)
        if not self.stopped:
            self._add_text(self._stops.flush())

    def _end(self, stop: str | None, spelling: str) -> None:
        if self._includes_stop:
            self._add_text(spelling)
        self.stopped = True
        self.stop = stop

    def _add_text(self, text: str) -> None:
        add_piece(self._pieces, Text(text))
