"""Reads a request for a response as the chat that it stands for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from denoised.api.dialects.constraints import Format
from denoised.api.dialects.content import Content, newest_user_message, refuse_unreadable
from denoised.api.dialects.fields import GenerationBody, TokenCount, TopCount
from denoised.api.dialects.messages import (
    Arguments,
    Call,
    Called,
    Conversation,
    Effort,
    Function,
    Message,
    leave_out_tools,
)
from denoised.api.http.bodies import Items, JsonBudget, RequestModel, named, validated
from denoised.chat.calls import NAME_CHARACTER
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


class _FunctionOutput(RequestModel):
    call_id: str = ""
    output: Content


class _ThoughtPart(RequestModel):
    text: str


class _Thought(RequestModel):
    content: Items[_ThoughtPart] = Field(default_factory=list)
    summary: Items[_ThoughtPart] = Field(default_factory=list)


class _Namespace(RequestModel):
    name: Annotated[str, Field(pattern="^" + NAME_CHARACTER + "{1,128}$")]
    tools: Items[dict[str, Any]]


@dataclass(frozen=True)
class GivenFunction:
    namespace: str | None
    function: Function


class Reasoning(RequestModel):
    effort: Effort | None = None


class TextOptions(RequestModel):
    format: Format | None = None


class ResponsesBody(Conversation, GenerationBody):
    input: Annotated[
        Items[dict[str, Any]],
        BeforeValidator(_as_items, json_schema_input_type=str | list[dict[str, Any]]),
    ]
    instructions: str | None = None
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    """Functions, and namespaces of them. Hosted tools are left out."""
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
    def functions(self) -> dict[str, GivenFunction]:
        """The tools, by the name that the model sees. Only a name in use twice has a namespace."""
        found = list(self._functions())
        uses = Counter(given.function.name for given in found)
        by_name = {}
        for given in found:
            name = given.function.name
            if given.namespace and uses[name] > 1:
                name = f"{given.namespace}__{name}"
            by_name[name] = given
        return by_name

    def to_request(self) -> Request:
        functions = [
            given.function.model_copy(update={"name": name})
            for name, given in self.functions.items()
        ]
        chat = self.chat(self._messages(), functions, self.reasoning.effort)
        top = None
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            top = self.top_logprobs or 0
        return self.request_for([chat], tools=self.calls(functions), top_logprobs=top)

    def format_constraints(self) -> list[Constraint]:
        given = self.text.format if self.text else None
        return given.as_constraints("text.format") if given else []

    def _functions(self) -> Iterator[GivenFunction]:
        left_out = set()
        is_any_left = self.tool_choice == "none"
        for index, entry in enumerate(self.tools):
            namespace = None
            tools = [entry]
            if entry.get("type") == "namespace":
                group = validated(_Namespace, entry, "tools", index)
                namespace = group.name
                tools = group.tools
            for tool in tools:
                kind = tool.get("type", "function")
                if kind == "function":
                    is_any_left = True
                    yield GivenFunction(namespace, validated(Function, tool, "tools", index))
                else:
                    left_out.add(str(kind))
        leave_out_tools(left_out, is_any_left=is_any_left)

    def _messages(self) -> list[Message]:
        history = _History(self.functions, self._json_budget)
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

    def __init__(self, functions: dict[str, GivenFunction], json_budget: JsonBudget | None) -> None:
        self.messages: list[Message] = []
        self._json_budget = json_budget
        self._shown_names = {
            (given.namespace, given.function.name): name for name, given in functions.items()
        }

    def add(self, item: dict[str, Any], index: int, *, is_newest: bool) -> None:
        param = f"input[{index}].type"
        match _type_of(item):
            case "message":
                self._add_message(item, index, is_newest=is_newest)
            case "reasoning":
                thought = validated(_Thought, item, "input", index)
                text = "\n".join(part.text for part in thought.content or thought.summary)
                self.messages.append(Message(role="assistant", reasoning_content=text))
            case "function_call":
                self._add_call(item, index)
            case "function_call_output":
                result = validated(_FunctionOutput, item, "input", index)
                message = Message(role="tool", content=result.output, tool_call_id=result.call_id)
                self.messages.append(message)
            case "web_search_call":
                pass
            case "item_reference":
                advice = "set `store: false`, so that the client sends the items themselves"
                raise InvalidRequest(f"{param}: this server stores no items; {advice}", param=param)
            case _:
                kinds = "message, reasoning, function_call or function_call_output"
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

    def _add_call(self, item: dict[str, Any], index: int) -> None:
        call = validated(_FunctionCall, item, "input", index, json_budget=self._json_budget)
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
