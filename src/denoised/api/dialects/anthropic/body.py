"""Reads a request of the Messages API as the chat that it stands for."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from denoised.api.dialects.carried_thoughts import CarriedThought
from denoised.api.dialects.constraints import Format
from denoised.api.dialects.content import (
    Content,
    as_parts,
    newest_user_message,
    part_text,
    refuse_unreadable,
)
from denoised.api.dialects.fields import GenerationBody, Stops, budget_of
from denoised.api.dialects.messages import (
    Call,
    Called,
    Conversation,
    Effort,
    Function,
    Message,
    Variables,
    leave_out_tools,
)
from denoised.api.http.bodies import Items, RequestModel, validated
from denoised.api.known_fields import check_fields
from denoised.chat.images import joined_lines
from denoised.decoding.parameters import MOST_TOKENS
from denoised.errors import InvalidRequest
from denoised.grammar.constraints import Constraint
from denoised.serving.request import Request

Blocks = Annotated[
    Items[dict[str, Any]],
    BeforeValidator(as_parts, json_schema_input_type=str | list[dict[str, Any]]),
]


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Blocks
    clear_at: Literal["next_user_message", "never"] = "never"
    """With `next_user_message`, a system message's text is left out once a user's follows it."""
    output_config: dict[str, Any] = Field(default_factory=dict)
    """A system message may have this in place of its content. Its `effort` has no effect."""

    @model_validator(mode="before")
    @classmethod
    def _with_content(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("output_config"):
            return data | {"content": data.get("content") or []}
        return data

    def check_options(self, place: str) -> None:
        given = {"clear_at": self.clear_at != "never", "output_config": bool(self.output_config)}
        for name, is_given in given.items():
            if is_given and self.role != "system":
                param = f"{place}.{name}"
                raise InvalidRequest(f"{param}: only a system message can have it", param=param)
        if self.output_config.get("format"):
            param = f"{place}.output_config.format"
            raise InvalidRequest(f"{param}: put it in the request's output_config", param=param)
        if self.output_config:
            check_fields({"output_config": self.output_config}, Turn, self.verdicts)


class _Text(RequestModel):
    text: str


class _Thought(RequestModel):
    thinking: str
    signature: CarriedThought = ""


class _ToolUse(RequestModel):
    id: str = ""
    name: str
    input: dict[str, Any] = Field(default_factory=dict)


class _ToolResult(RequestModel):
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"

    @property
    def text(self) -> str:
        if self.is_error or self.status == "failed":
            return f"Error: {self.content}"
        if self.status == "running":
            return f"Still running: {self.content}"
        return self.content


class _Tool(Function):
    parameters: dict[str, Any] = Field(default_factory=dict, validation_alias="input_schema")
    input_examples: Items[dict[str, Any]] = Field(default_factory=list)

    def to_function(self, *, may_defer: bool) -> Function:
        examples = [json.dumps(example, ensure_ascii=False) for example in self.input_examples]
        lines = [self.description, *(f"Example: {example}" for example in examples)]
        return Function(
            name=self.name,
            description="\n".join(filter(None, lines)),
            parameters=self.parameters,
            strict=self.strict,
            defer_loading=self.defer_loading and may_defer,
        )


class MessagesToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=-1, le=MOST_TOKENS)] = -1
    display: str = "summarized"


class OutputConfig(RequestModel):
    format: Format | None = None


class MessagesBody(GenerationBody):
    messages: Annotated[Items[Turn], Field(min_length=1)]
    """The reply continues a last message that is the assistant's."""
    system: Blocks = Field(default_factory=list)
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    """Those that Anthropic defines, such as `web_search`, are left out."""
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    stop_sequences: Stops = Field(default_factory=list)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None
    """The older name of `output_config.format`."""
    chat_template_kwargs: Variables = Field(default_factory=dict)

    def to_request(self) -> Request:
        choice = self.tool_choice
        thinking = self.thinking
        in_openai_terms = {"any": "required", "tool": {"name": choice.name}}
        conversation = Conversation.model_validate(
            {
                "tool_choice": in_openai_terms.get(choice.type, choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )
        effort: Effort | None = None
        if thinking:
            effort = "high" if thinking.type in ("enabled", "adaptive") else "none"
        functions = self._functions()
        messages = list(self._messages())
        chat = replace(conversation.chat(messages, functions, effort), continues=True)
        request = self.request_for([chat], tools=conversation.calls(functions))
        stops = [*request.parsing.stops, *filter(None, self.stop_sequences)]
        request = replace(request, parsing=replace(request.parsing, stops=stops))
        if thinking:
            budget = budget_of(thinking.budget_tokens)
            request = replace(request, thinking=replace(request.thinking, budget=budget))
        # Clients ask for no tokens to fill the prompt cache.
        return request.without_reply() if self.output_limit == 0 else request

    def format_constraints(self) -> list[Constraint]:
        given = self.output_config.format or self.output_format
        return given.as_constraints("output_config.format") if given else []

    def _functions(self) -> list[Function]:
        kinds = [str(tool.get("type") or "custom") for tool in self.tools]
        is_any_left = "custom" in kinds or self.tool_choice.type == "none"
        leave_out_tools((kind for kind in kinds if kind != "custom"), is_any_left=is_any_left)
        # A search that Anthropic would run is left out, so it would never find a deferred tool.
        may_defer = not any(kind.startswith("tool_search") for kind in kinds)
        return [
            validated(_Tool, tool, "tools", index).to_function(may_defer=may_defer)
            for index, (tool, kind) in enumerate(zip(self.tools, kinds, strict=True))
            if kind == "custom"
        ]

    def _messages(self) -> Iterator[Message]:
        texts = [
            validated(_Text, block, "system", index).text for index, block in enumerate(self.system)
        ]
        system = Message.model_validate({"role": "system", "content": texts})
        if system.content:
            yield system
        roles = [turn.role for turn in self.messages]
        newest = newest_user_message(roles)
        last_of_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
        for index, turn in enumerate(self.messages):
            turn.check_options(f"messages[{index}]")
            if turn.output_config and not turn.content:
                continue
            if turn.clear_at == "next_user_message" and index < last_of_user:
                yield from _without_text(turn, index)
                continue
            # Claude Code puts a file that a tool has read beside that tool's result.
            has_results = any(block.get("type") == "tool_result" for block in turn.content)
            if index == newest and not has_results:
                refuse_unreadable(turn.content, f"messages[{index}].content[{{}}].type")
            yield from _messages_of(turn, index)


def _without_text(turn: Turn, index: int) -> Iterator[Message]:
    """Keeps only what a system message says about tools."""
    others = [block for block in turn.content if block.get("type") != "text"]
    if others:
        yield from _messages_of(turn.model_copy(update={"content": others}), index)


def _messages_of(turn: Turn, index: int) -> Iterator[Message]:
    """Splits a turn: a tool's result is a message of its own, between the texts around it."""
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[Call] = []
    has_results = False
    for position, block in enumerate(turn.content):
        place: tuple[str | int, ...] = "messages", index, "content", position
        match block.get("type"), turn.role:
            case "text", _:
                texts.append(validated(_Text, block, *place).text)
            case "thinking", "assistant":
                thought = validated(_Thought, block, *place)
                thoughts.append(thought.thinking or thought.signature)
            case "redacted_thinking", "assistant":
                pass  # only Anthropic can read it
            case "tool_use", "assistant":
                use = validated(_ToolUse, block, *place)
                calls.append(Call(id=use.id, function=Called(name=use.name, arguments=use.input)))
            case "tool_result", "user":
                result = validated(_ToolResult, block, *place)
                has_results = True
                if texts:
                    yield Message(role="user", content=joined_lines(texts))
                    texts.clear()
                yield Message(role="tool", content=result.text, tool_call_id=result.tool_use_id)
            case _:
                param = f"messages[{index}].content[{position}].type"
                texts.append(_other_text(block, turn, param))
    if texts or not has_results:
        fields = {"role": turn.role, "content": texts, "reasoning_content": "\n".join(thoughts)}
        yield Message.model_validate(fields).model_copy(update={"tool_calls": calls})


def _other_text(block: dict[str, Any], turn: Turn, param: str) -> str:
    with suppress(ValueError):
        return part_text(block)
    own = "thinking or tool_use" if turn.role == "assistant" else "document or tool_result"
    message = f"{param}: the block cannot be read; it should be text, {own}"
    raise InvalidRequest(message, param=param, detail=f"it is {block.get('type')!s:.40}")
