"""POST /v1/chat/completions"""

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
from denoised.api.dialects.writer import new_call_id, text_in
from denoised.api.framing import Frame
from denoised.api.http.bodies import Items
from denoised.api.schemas import Json
from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Text, Thought
from denoised.chat.prompts import Chat
from denoised.errors import InvalidRequest
from denoised.serving.events import Event, Part
from denoised.serving.request import Request
from denoised.serving.resolved import ResolvedPrompts


class ChatPromptBody(Conversation):
    messages: Annotated[Items[Message], Field(min_length=1)]
    tools: Items[Tool] = Field(default_factory=list)
    reasoning_effort: Effort | None = None
    """`none` turns thinking off, and any other value turns it on."""

    @field_validator("messages", mode="before")
    @classmethod
    def _newest_is_readable(cls, messages: Any) -> Any:
        if not isinstance(messages, list):
            return messages
        if not all(isinstance(message, dict) for message in messages):
            return messages
        index = newest_user_message([message.get("role") for message in messages])
        if index is None:
            return messages
        newest = messages[index]
        refuse_unreadable(newest.get("content"), f"messages[{index}].content")
        for name in MEDIA_FIELDS:
            if newest.get(name):
                param = f"messages[{index}].{name}"
                raise InvalidRequest(f"{param}: this model reads text only", param=param)
        return messages

    def to_chat(self) -> Chat:
        require_content(self.messages)
        functions = [tool.function for tool in self.tools]
        return self.chat(self.messages, functions, self.reasoning_effort)


class ChatBody(ChatPromptBody, ChoicesBody):
    logprobs: bool = False
    top_logprobs: TopCount = None

    def to_request(self) -> Request:
        chat = self.to_chat()
        top = None
        if self.logprobs or self.top_logprobs:
            top = self.top_logprobs or 0
        tools = self.calls([tool.function for tool in self.tools])
        return self.request_for([chat], tools=tools, top_logprobs=top)


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Any, request: ResolvedPrompts, model: str) -> None:
        super().__init__(body, request, model)
        self._calls_sent: Counter[int] = Counter()  # by choice

    def whole(self, events: list[Event]) -> Json:
        reply = super().whole(events)
        count = self.request.format.prompt_logprobs
        if count is not None:
            parts = [event for event in events if isinstance(event, Part) and event.choice == 0]
            reply["prompt_logprobs"] = prompt_logprobs(parts, count)
        return reply

    def opening(self) -> Iterator[Frame]:
        for index in range(self.request.prompts.choices):
            delta = {"role": "assistant", "content": ""}
            yield self.chunk([{"index": index, "delta": delta, "finish_reason": None}])

    def message(self, parts: list[Part]) -> Json:
        calls = [_call(part.content) for part in parts if isinstance(part.content, ToolCall)]
        text = text_in(parts, Text)
        thought = text_in(parts, Thought)
        message: Json = {"role": "assistant", "content": text}
        if thought:
            message["reasoning_content"] = thought
        if calls:
            message["content"] = text or None
            message["tool_calls"] = calls
        return {"message": message} | self._logprobs(parts)

    def delta(self, part: Part | None) -> Json:
        match part:
            case Part(content=Text(text)):
                return {"delta": {"content": text}} | self._logprobs([part])
            case Part(content=Thought(text)):
                return {"delta": {"reasoning_content": text}}
            case Part(choice, ToolCall() as call):
                index = self._calls_sent[choice]
                self._calls_sent[choice] += 1
                return {"delta": {"tool_calls": [{"index": index} | _call(call)]}}
        return {"delta": {}}

    def replacement(self, answer: str, thought: str, parts: list[Part]) -> Json:
        delta = {"content": answer}
        if thought:
            delta["reasoning_content"] = thought
        return {"delta": delta} | self._logprobs(parts)

    def _logprobs(self, parts: list[Part]) -> Json:
        if self.request.format.top_logprobs is None:
            return {}
        return {"logprobs": {"content": logprob_entries(reply_logprobs(parts)), "refusal": None}}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": new_call_id(), "type": "function", "function": function}
