"""Writes Ollama's replies. A stream's lines have the same form as a whole reply."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime

from denoised.api.dialects.logprobs import logprob_entries, reply_logprobs
from denoised.api.dialects.ollama.body import OllamaBody
from denoised.api.dialects.writer import Writer, new_call_id, text_in
from denoised.api.errors import full_message
from denoised.api.framing import Frame
from denoised.api.schemas import Json
from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Text, Thought
from denoised.errors import RequestError
from denoised.serving.events import Event, Finish, Part, Usage
from denoised.serving.resolved import ResolvedPrompts

_NANOSECONDS = 1e9


def ollama_error(error: RequestError) -> Json:
    return {"error": full_message(error)}


class _OllamaWriter(Writer):
    def __init__(self, body: OllamaBody, request: ResolvedPrompts, model: str) -> None:
        self._model = body.model or model  # clients file a reply under the name that they sent
        self._has_logprobs = request.format.top_logprobs is not None
        self._began = time.monotonic_ns()
        self._only_loads = body.only_loads
        self._reason = "stop"

    @abstractmethod
    def content(self, parts: list[Part]) -> Json: ...

    def whole(self, events: list[Event]) -> Json:
        parts = [event for event in events if isinstance(event, Part)]
        self._note_finish(parts[-1])
        usage = next(event for event in events if isinstance(event, Usage))
        return self._line(parts) | self._ending(usage)

    def frames(self, event: Event) -> Iterator[Frame]:
        match event:
            case Part(content=Finish()):
                self._note_finish(event)
            case Part():
                yield Frame(self._line([event]))
            case Usage():
                yield Frame(self._line([]) | self._ending(event))

    def keep_alive(self) -> Frame:
        return Frame(self._line([]))

    def failure(self, error: RequestError) -> Iterator[Frame]:
        yield Frame(ollama_error(error))

    def _note_finish(self, part: Part) -> None:
        if isinstance(part.content, Finish) and part.content.reason == "length":
            self._reason = "length"

    def _line(self, parts: list[Part]) -> Json:
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        line = {"model": self._model, "created_at": now, **self.content(parts), "done": False}
        if self._has_logprobs and (logprobs := reply_logprobs(parts)):
            line["logprobs"] = logprob_entries(logprobs)
        return line

    def _ending(self, usage: Usage) -> Json:
        if self._only_loads:
            return {"done": True, "done_reason": "load"}
        return {
            "done": True,
            "done_reason": self._reason,
            "total_duration": time.monotonic_ns() - self._began,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": round(usage.prefill_seconds * _NANOSECONDS),
            "eval_count": usage.completion_tokens,
            "eval_duration": round(usage.denoising_seconds * _NANOSECONDS),
        }


class OllamaChatWriter(_OllamaWriter):
    _calls_sent = 0

    def content(self, parts: list[Part]) -> Json:
        message: Json = {"role": "assistant", "content": text_in(parts, Text), **_thinking(parts)}
        calls = [self._call(part.content) for part in parts if isinstance(part.content, ToolCall)]
        if calls:
            message["tool_calls"] = calls
        return {"message": message}

    def _call(self, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": call.parsed_arguments()}
        function["index"] = self._calls_sent
        self._calls_sent += 1
        return {"id": new_call_id(), "function": function}


class OllamaGenerateWriter(_OllamaWriter):
    def content(self, parts: list[Part]) -> Json:
        return {"response": text_in(parts, Text), **_thinking(parts)}


def _thinking(parts: list[Part]) -> Json:
    thought = text_in(parts, Thought)
    return {"thinking": thought} if thought else {}
