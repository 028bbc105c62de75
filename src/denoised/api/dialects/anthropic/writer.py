"""Writes a message block by block, in the events and the error shape of the Messages API."""

from collections.abc import Iterator
from itertools import groupby

from denoised.api.dialects.anthropic.body import MessagesBody
from denoised.api.dialects.carried_thoughts import carrying
from denoised.api.dialects.writer import Writer, new_id, text_in
from denoised.api.errors import full_message, status_and_type
from denoised.api.framing import Frame
from denoised.api.schemas import Json
from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Piece, Text, Thought
from denoised.errors import ContextLengthExceeded, RequestError
from denoised.serving.events import Event, Finish, Part, PromptRead, Usage
from denoised.serving.resolved import ResolvedPrompts

_ERROR_TYPES = {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def messages_error(error: RequestError) -> Json:
    status, kind = status_and_type(error)
    message = full_message(error)
    if isinstance(error, ContextLengthExceeded):  # agents shorten their history on these words
        message = f"prompt is too long: {message}"
    body: Json = {"type": _ERROR_TYPES.get(status, kind), "message": message}
    if error.param == "thread":  # on this code, the SDK's tool runner sends whole conversations
        body["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": body}


class MessagesWriter(Writer):
    def __init__(self, body: MessagesBody, request: ResolvedPrompts, model: str) -> None:
        self._heading: Json = {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "preset": request.preset,
        }
        self._shows_thoughts = not body.thinking or body.thinking.display != "omitted"
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._index = -1  # of the latest block
        self._open: type[Piece] | None = None  # that block's kind, until it is closed
        self._omitted: list[str] = []  # of the open thought

    def whole(self, events: list[Event]) -> Json:
        blocks: list[Json] = []
        parts = (event for event in events if isinstance(event, Part))
        for kind, group in groupby(parts, lambda part: type(part.content)):
            if kind is Text or kind is Thought:
                joined = kind(text_in(group, kind))
                blocks.append(self._block(joined))
                continue
            for part in group:
                if isinstance(part.content, Finish):
                    self._ending = _ending(part.content)
                elif isinstance(part.content, ToolCall):
                    blocks.append(self._block(part.content))
        usage = next(_usage(event) for event in events if isinstance(event, Usage))
        return self._heading | {"content": blocks, **self._ending, "usage": usage}

    def keep_alive(self) -> Frame:
        return _frame("ping")

    def failure(self, error: RequestError) -> Iterator[Frame]:
        yield Frame(messages_error(error), event="error")

    def frames(self, event: Event) -> Iterator[Frame]:
        match event:
            case PromptRead(tokens, cached):
                # The first frame holds the prompt's usage, so it cannot be sent any earlier.
                begun = {"content": [], **self._ending, "usage": _input(tokens, cached)}
                yield _frame("message_start", message=self._heading | begun)
            case Part(content=Text() | Thought() | ToolCall() as piece):
                yield from self._write(piece)
            case Part(content=Finish() as finish):
                self._ending = _ending(finish)
                yield from self._close()
            case Usage():
                yield _frame("message_delta", delta=self._ending, usage=_usage(event))
                yield _frame("message_stop")

    def _write(self, piece: Piece) -> Iterator[Frame]:
        if isinstance(piece, ToolCall):
            yield from self._begin(ToolCall(piece.name, "{}"))
            yield self._delta(type="input_json_delta", partial_json=piece.arguments)
            yield from self._close()
            return
        kind = type(piece)
        if self._open is not kind:
            yield from self._begin(kind(""))
        if isinstance(piece, Text):
            yield self._delta(type="text_delta", text=piece.text)
        elif self._shows_thoughts:
            yield self._delta(type="thinking_delta", thinking=piece.text)
        else:
            self._omitted.append(piece.text)

    def _begin(self, empty: Piece) -> Iterator[Frame]:
        yield from self._close()
        self._index += 1
        self._open = type(empty)
        yield _frame("content_block_start", index=self._index, content_block=self._block(empty))

    def _close(self) -> Iterator[Frame]:
        if self._open is Thought:
            yield self._delta(
                type="signature_delta", signature=self._signature("".join(self._omitted))
            )
            self._omitted = []
        if self._open:
            self._open = None
            yield _frame("content_block_stop", index=self._index)

    def _delta(self, **delta: str) -> Frame:
        return _frame("content_block_delta", index=self._index, delta=delta)

    def _signature(self, thought: str) -> str:
        """Clients drop a thought that has no signature. Only an omitted one needs to be carried."""
        return carrying(thought) if thought and not self._shows_thoughts else self._heading["id"]

    def _block(self, piece: Piece) -> Json:
        if isinstance(piece, Text):
            return {"type": "text", "text": piece.text}
        if isinstance(piece, Thought):
            text = piece.text if self._shows_thoughts else ""
            return {"type": "thinking", "thinking": text, "signature": self._signature(piece.text)}
        return {
            "type": "tool_use",
            "id": new_id("toolu"),
            "name": piece.name,
            "input": piece.parsed_arguments(),
        }


def _frame(kind: str, /, **fields: object) -> Frame:
    return Frame({"type": kind, **fields}, event=kind)


def _ending(finish: Finish) -> Json:
    if finish.stop and finish.reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
    return {"stop_reason": _STOP_REASONS[finish.reason], "stop_sequence": None}


def _input(tokens: int, cached: int) -> Json:
    """Unlike OpenAI's count, `input_tokens` leaves out those that were cached."""
    return {
        "input_tokens": tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": 0,
    }


def _usage(usage: Usage) -> Json:
    written = {"output_tokens": usage.completion_tokens, "steps": usage.steps}
    return _input(usage.prompt_tokens, usage.cached_tokens) | written
