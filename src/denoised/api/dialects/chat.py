"""POST /v1/chat/completions"""

import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, field_validator

from denoised.api.dialects.choices import ChoicesWriter
from denoised.api.dialects.content import newest_user_message, refuse_unreadable
from denoised.api.dialects.fields import ChoicesBody, TopCount
from denoised.api.dialects.logprobs import logprob_entries, prompt_logprobs, reply_logprobs
from denoised.api.dialects.messages import (
    MEDIA_FIELDS,
    Conversation,
    Effort,
    Message,
    Tool,
    require_content,
)
from denoised.api.dialects.writer import text_in
from denoised.api.framing import Frame
from denoised.api.http.bodies import Items
from denoised.api.schemas import Json
from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Text, Thought
from denoised.chat.prompts import Chat
from denoised.errors import InvalidRequest
from denoised.serving.events import Event, Part
from denoised.serving.request import Request


class ChatPromptBody(Conversation):
    messages: Annotated[Items[Message], Field(min_length=1)]
    tools: Items[Tool] = Field(default_factory=list)
    reasoning_effort: Effort | None = None
    """`none` turns thinking off, and any other value turns it on."""

    @field_validator("messages", mode="before")
    @classmethod
    def _newest_is_readable(cls, messages: Any) -> Any:
        if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
            return messages
        if (index := newest_user_message([each.get("role") for each in messages])) is not None:
            refuse_unreadable(messages[index].get("content"), f"messages[{index}].content")
            for name in filter(messages[index].get, MEDIA_FIELDS):
                param = f"messages[{index}].{name}"
                raise InvalidRequest(f"{param}: this model reads text only", param=param)
        return messages

    def to_chat(self) -> Chat:
        require_content(self.messages)
        return self.chat(
            self.messages, [tool.function for tool in self.tools], self.reasoning_effort
        )


class ChatBody(ChatPromptBody, ChoicesBody):
    logprobs: bool = False
    top_logprobs: TopCount = None

    def to_request(self) -> Request:
        chat = self.to_chat()
        top = (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None
        tools = self.calls([tool.function for tool in self.tools])
        return self.request_for([chat], tools=tools, top_logprobs=top)


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Any, request: Request, model: str) -> None:
        super().__init__(body, request, model)
        self._calls: Counter[int] = Counter()

    def whole(self, events: list[Event]) -> Json:
        if (count := self.request.prompt_logprobs) is None:
            return super().whole(events)
        parts = [event for event in events if isinstance(event, Part) and not event.choice]
        return super().whole(events) | {"prompt_logprobs": prompt_logprobs(parts, count)}

    def opening(self) -> Iterator[Frame]:
        for index in range(self.request.choices):
            delta = {"role": "assistant", "content": ""}
            yield self.chunk([{"index": index, "delta": delta, "finish_reason": None}])

    def message(self, parts: list[Part]) -> Json:
        calls = [_call(part.content) for part in parts if isinstance(part.content, ToolCall)]
        extras = {"reasoning_content": text_in(parts, Thought), "tool_calls": calls}
        content = text_in(parts, Text) or (None if calls else "")
        message = {"role": "assistant", "content": content} | {k: v for k, v in extras.items() if v}
        return {"message": message} | self._logprobs(parts)

    def delta(self, part: Part | None) -> Json:
        match part:
            case Part(content=Text(text)):
                return {"delta": {"content": text}} | self._logprobs([part])
            case Part(content=Thought(text)):
                return {"delta": {"reasoning_content": text}}
            case Part(choice, ToolCall() as call):
                self._calls[choice] += 1
                return {"delta": {"tool_calls": [{"index": self._calls[choice] - 1} | _call(call)]}}
        return {"delta": {}}

    def replacement(self, answer: str, thought: str, parts: list[Part]) -> Json:
        delta = {"content": answer} | ({"reasoning_content": thought} if thought else {})
        return {"delta": delta} | self._logprobs(parts)

    def _logprobs(self, parts: list[Part]) -> Json:
        if self.request.top_logprobs is None:
            return {}
        return {"logprobs": {"content": logprob_entries(reply_logprobs(parts)), "refusal": None}}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
