"""Reads a request for a response as the chat that it stands for."""

from collections import defaultdict
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from denoised.api.dialects.carried_thoughts import CarriedThought
from denoised.api.dialects.constraints import Format
from denoised.api.dialects.content import Content, available, newest_user_message, refuse_unreadable
from denoised.api.dialects.fields import ReportingBody, TokenCount, TopCount
from denoised.api.dialects.messages import (
    Arguments,
    Call,
    Called,
    Conversation,
    Effort,
    Message,
)
from denoised.api.dialects.responses.tools import SEARCH, GivenTool, ToolList, tools_by_name
from denoised.api.http.bodies import Items, JsonBudget, RequestModel, named, validated
from denoised.errors import InvalidRequest
from denoised.grammar.constraints import Constraint
from denoised.serving.request import Request


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Said(RequestModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class _FunctionCall(RequestModel):
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: Arguments = Field(default_factory=dict)


class _CustomCall(_FunctionCall):
    input: str


class _FunctionOutput(RequestModel):
    call_id: str = ""
    output: Content


class _ThoughtPart(RequestModel):
    text: str


class _Thought(RequestModel):
    content: Items[_ThoughtPart] = Field(default_factory=list)
    summary: Items[_ThoughtPart] = Field(default_factory=list)
    encrypted_content: CarriedThought = ""


class Reasoning(RequestModel):
    effort: Effort | None = None


class TextOptions(RequestModel):
    format: Format | None = None


class ResponsesBody(Conversation, ReportingBody):
    input: Annotated[
        Items[dict[str, Any]],
        BeforeValidator(_as_items, json_schema_input_type=str | list[dict[str, Any]]),
    ]
    instructions: str | None = None
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    """Functions, custom tools, namespaces, and a client's tool search. Hosted ones are left out."""
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: TextOptions | None = None
    max_tokens: TokenCount = named("max_output_tokens", "max_tokens", "n_predict")
    """The output limit. It is lowered to what fits the context."""
    top_logprobs: TopCount = None
    include: Items[str] = Field(default_factory=list)
    metadata: dict[str, Any] | None = None
    truncation: Literal["disabled", "auto"] = "disabled"
    """A prompt is never cut: under both, one that is too long is a 400."""
    _json_budget: JsonBudget | None = None

    def model_post_init(self, json_budget: JsonBudget | None) -> None:
        """Items are read later, and the JSON in their arguments counts with the body's."""
        self._json_budget = json_budget

    @cached_property
    def given_tools(self) -> dict[str, GivenTool]:
        return tools_by_name(self.tools, self.input, may_be_none=self.tool_choice == "none")

    def to_request(self) -> Request:
        tools = self.given_tools
        can_search = any(given.kind == "search" for given in tools.values())
        functions = []
        for name, given in tools.items():
            must_be_found = can_search and given.function.defer_loading
            is_deferred = must_be_found or given.found_in is not None
            changes = {"name": name, "defer_loading": is_deferred}
            functions.append(given.function.model_copy(update=changes))
        chat = self.chat(self._messages(), functions, self.reasoning.effort)
        top = None
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            top = self.top_logprobs or 0
        return self.request_for([chat], tools=self.calls(functions), top_logprobs=top)

    def format_constraints(self) -> list[Constraint]:
        given = self.text.format if self.text else None
        return given.as_constraints("text.format") if given else []

    def _messages(self) -> list[Message]:
        history = _History(self.given_tools, self._json_budget)
        if self.instructions:
            history.messages.append(Message(role="system", content=self.instructions))
        newest = newest_user_message([item.get("role") for item in self.input])
        for index, item in enumerate(self.input):
            history.add(item, index, is_newest=index == newest)
        if not history.messages:
            raise InvalidRequest("input: there is no message in it", param="input")
        return history.messages


class _History:
    """Gathers items into messages. One turn's thought, text and calls are separate items."""

    def __init__(self, tools: dict[str, GivenTool], json_budget: JsonBudget | None) -> None:
        self.messages: list[Message] = []
        self._json_budget = json_budget
        self._shown_names = {
            (given.namespace, given.function.name): name for name, given in tools.items()
        }
        self._found: defaultdict[int | None, list[str]] = defaultdict(list)  # by item
        for name, given in tools.items():
            self._found[given.found_in].append(available(name))

    def add(self, item: dict[str, Any], index: int, *, is_newest: bool) -> None:
        param = f"input[{index}].type"
        match _type_of(item):
            case "message":
                self._add_message(item, index, is_newest=is_newest)
            case "reasoning":
                thought = validated(_Thought, item, "input", index)
                text = "\n".join(part.text for part in thought.content or thought.summary)
                text = thought.encrypted_content or text
                self.messages.append(Message(role="assistant", reasoning_content=text))
            case "function_call":
                self._add_call(self._validated_call(item, index))
            case "custom_tool_call":
                call = validated(_CustomCall, item, "input", index)
                self._add_call(call.model_copy(update={"arguments": {"input": call.input}}))
            case "tool_search_call":
                self._add_call(self._validated_call(item | {"name": SEARCH}, index))
            case "tool_search_output":
                call_id = validated(ToolList, item, "input", index).call_id
                text = "\n".join(self._found[index]) or "No further tool was found."
                self.messages.append(Message(role="tool", content=text, tool_call_id=call_id))
            case "additional_tools":
                if text := "\n".join(self._found[index]):
                    self.messages.append(Message(role="developer", content=text))
            case "function_call_output" | "custom_tool_call_output":
                result = validated(_FunctionOutput, item, "input", index)
                message = Message(role="tool", content=result.output, tool_call_id=result.call_id)
                self.messages.append(message)
            case "web_search_call":
                pass
            case "item_reference":
                advice = "set `store: false`, so that the client sends the items themselves"
                raise InvalidRequest(f"{param}: this server stores no items; {advice}", param=param)
            case _:
                kinds = "a message, reasoning, a tool's call or its output, or additional_tools"
                raise InvalidRequest(f"{param}: Input should be {kinds}", param=param)

    def _add_message(self, item: dict[str, Any], index: int, *, is_newest: bool) -> None:
        said = validated(_Said, item, "input", index)
        if is_newest:
            refuse_unreadable(said.content, f"input[{index}].content")
        message = validated(Message, dict(said), "input", index)
        if message.role == "assistant":
            turn = self._assistant_turn()
            if not turn.content:
                turn.content = message.content
                return
        self.messages.append(message)

    def _validated_call(self, item: dict[str, Any], index: int) -> _FunctionCall:
        return validated(_FunctionCall, item, "input", index, json_budget=self._json_budget)

    def _add_call(self, call: _FunctionCall) -> None:
        name = self._shown_names.get((call.namespace, call.name), call.name)
        called = Called(name=name, arguments=call.arguments)
        turn = self._assistant_turn()
        if turn.tool_calls is None:
            turn.tool_calls = []
        turn.tool_calls.append(Call(id=call.call_id, function=called))

    def _assistant_turn(self) -> Message:
        """Returns the last message if it is the assistant's, and otherwise starts one."""
        if not self.messages or self.messages[-1].role != "assistant":
            self.messages.append(Message(role="assistant"))
        return self.messages[-1]


def _type_of(item: dict[str, Any]) -> Any:
    if item.get("type"):
        return item["type"]
    return "item_reference" if item.keys() == {"id"} else "message"
