"""Reads a request for a response as the chat that it stands for."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from denoised.api.dialects.constraints import Format
from denoised.api.dialects.content import Content, newest_user_message, refuse_unreadable
from denoised.api.dialects.fields import GenerationBody, TokenCount, TopCount, named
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
from denoised.api.http.bodies import Items, JsonBudget, RequestModel, validated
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
    def functions(self) -> dict[str, tuple[str | None, Function]]:
        """The tools, by the name that the model sees. It has a namespace only if it must."""
        found = list(self._functions())
        uses = Counter(function.name for _, function in found)
        return {
            f"{space}__{each.name}" if space and uses[each.name] > 1 else each.name: (space, each)
            for space, each in found
        }

    def to_request(self) -> Request:
        functions = [
            each.model_copy(update={"name": name}) for name, (_, each) in self.functions.items()
        ]
        chat = self.chat(self._messages(), functions, self.reasoning.effort)
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        top = (self.top_logprobs or 0) if wants_logprobs else None
        return self.request_for([chat], tools=self.calls(functions), top_logprobs=top)

    def format_constraints(self) -> list[Constraint]:
        given = self.text.format if self.text else None
        return given.as_constraints("text.format") if given else []

    def _functions(self) -> Iterator[tuple[str | None, Function]]:
        left_out, is_any_left = set(), self.tool_choice == "none"
        for index, tool in enumerate(self.tools):
            is_namespace = tool.get("type") == "namespace"
            space = validated(_Namespace, tool, "tools", index) if is_namespace else None
            for each in space.tools if space else [tool]:
                if (kind := each.get("type", "function")) == "function":
                    is_any_left = True
                    yield space.name if space else None, validated(Function, each, "tools", index)
                else:
                    left_out.add(str(kind))
        leave_out_tools(left_out, is_any_left=is_any_left)

    def _messages(self) -> list[Message]:
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        shown_as = {(space, each.name): name for name, (space, each) in self.functions.items()}

        def own_turn() -> Message:
            """A turn's thought, text and calls come as items of their own."""
            if not messages or messages[-1].role != "assistant":
                messages.append(Message(role="assistant"))
            return messages[-1]

        newest = newest_user_message([item.get("role") for item in self.input])
        for index, item in enumerate(self.input):
            match item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"):
                case "message":
                    given = validated(_Said, item, "input", index)
                    if index == newest:
                        refuse_unreadable(given.content, f"input[{index}].content")
                    said = validated(Message, dict(given), "input", index)
                    if said.role == "assistant" and not own_turn().content:
                        own_turn().content = said.content
                    else:
                        messages.append(said)
                case "reasoning":
                    thought = validated(_Thought, item, "input", index)
                    parts = thought.content or thought.summary
                    text = "\n".join(part.text for part in parts)
                    messages.append(Message(role="assistant", reasoning_content=text))
                case "function_call":
                    call = validated(
                        _FunctionCall, item, "input", index, json_budget=self._json_budget
                    )
                    turn = own_turn()
                    name = shown_as.get((call.namespace, call.name), call.name)
                    called = Called(name=name, arguments=call.arguments)
                    turn.tool_calls = turn.tool_calls or []
                    turn.tool_calls.append(Call(id=call.call_id, function=called))
                case "function_call_output":
                    result = validated(_FunctionOutput, item, "input", index)
                    messages.append(
                        Message(role="tool", content=result.output, tool_call_id=result.call_id)
                    )
                case "web_search_call":
                    pass
                case "item_reference":
                    param = f"input[{index}].type"
                    advice = "set `store: false`, so that the client sends the items themselves"
                    raise InvalidRequest(
                        f"{param}: this server stores no items; {advice}", param=param
                    )
                case _:
                    param = f"input[{index}].type"
                    kinds = "message, reasoning, function_call or function_call_output"
                    raise InvalidRequest(f"{param}: Input should be {kinds}", param=param)
        if not messages:
            raise InvalidRequest("input: there is no message in it", param="input")
        return messages
