"""Finds where a tool call ends in a reply, also when the model leaves out one of its markers."""

from collections.abc import Mapping
from dataclasses import dataclass

from denoised.chat.calls import ToolCall
from denoised.chat.output import ParserOutput
from denoised.chat.scanner import Unread, scan
from denoised.chat.signs import Signs
from denoised.chat.syntax import CallForm
from denoised.chat.tagged import Signature, read_tagged_call


@dataclass(frozen=True)
class _Unmarked:
    """What came before a call that has no opening marker."""

    line_break: str  # becomes text again if this turns out to be no call
    starts_line: bool


class CallReader:
    """The part of the parser that reads tool calls. A shallow copy is an independent one."""

    def __init__(self, form: CallForm, signs: Signs, tools: Mapping[str, Signature]) -> None:
        self._form = form
        self._signs = signs
        self._tools = tools
        self.opening = signs.of(form.open)
        self.before_name = form.before_name
        self._closing = signs.of(form.close)
        self._quote = signs.of(form.quote)
        # A call whose closing marker is missing ends where the next one opens.
        self._ends = (self._closing, self.opening)
        self.is_open = False
        self._text = ""  # of the call that is open
        self._unmarked: _Unmarked | None = None

    @property
    def may_be_prose(self) -> bool:
        """Whether the open call has no marker and began in the middle of a line."""
        return self._unmarked is not None and not self._unmarked.starts_line

    def may_open(self, text: str) -> bool:
        """Tells whether the text is the start of an opening marker that is spelled out."""
        return bool(text.strip()) and self._form.open.startswith(text.lstrip("\n"))

    def open(self) -> None:
        self.is_open = True
        self._text = ""

    def open_unmarked(self, found: str, unread: Unread, output: ParserOutput) -> bool:
        """Opens a call if a tool's name follows `found`. Returns False if it is too soon to say."""
        headings = [name + end for name in self._tools for end in self._form.after_name]
        if any(map(unread.text.startswith, headings)):
            line_break = found.removesuffix(self.before_name)
            starts_line = bool(line_break) or not output.is_answering
            self._unmarked = _Unmarked(line_break, starts_line)
            self.is_open = True
            self._text = self.before_name
        elif any(heading.startswith(unread.text) for heading in headings):
            unread.put_back(found)
            return False
        else:
            output.add_answer(found)
        return True

    def advance(self, unread: Unread, output: ParserOutput) -> bool:
        """Reads the open call up to its next marker. Returns whether there may be more to read."""
        plain, found = unread.read_to(self._ends)
        self._text += plain
        if found is None:
            return False
        if self._form.inside_string(self._text, self._quote):
            self._text += found
        else:
            self._end(found, unread, output)
        return True

    def end_with_reply(self, unread: Unread, output: ParserOutput) -> None:
        """Ends the open call without a marker, as nothing more will come."""
        self._text += unread.take()
        self._end("", unread, output)

    def _end(self, marker: str, unread: Unread, output: ParserOutput) -> None:
        text = self._text
        unmarked = self._unmarked
        self.is_open = False
        self._unmarked = None

        call = self._parse(text)
        if not call:
            # If a string was never closed, the markers that it seemed to hold were real.
            before, earlier_marker, after = scan(text, self._ends)
            if earlier_marker:
                unread.put_back(after + marker)
                text = before
                marker = earlier_marker
                call = self._parse(text)

        # With neither marker, a call in the middle of a line may only be prose about one.
        is_closed = marker == self._closing
        if unmarked and not (call and (is_closed or unmarked.starts_line)):
            output.add_answer(unmarked.line_break + text)
        elif call:
            output.add_call(call)
            unread.padding = "\n"
        else:
            output.add_malformed_call(text)
        if marker == self.opening:
            unread.put_back(marker)

    def _parse(self, signed: str) -> ToolCall | None:
        text = self._signs.spelled_out(signed, but=self._form.quote)
        if self._form.tagged and (call := read_tagged_call(text, self._tools)):
            return call
        return self._form.read(text, self._quote)
