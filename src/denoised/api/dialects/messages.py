"""Messages and tools, as the chat dialects share them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import structlog
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationInfo,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from denoised.api.dialects.content import AVAILABLE, Content, defining, system_text_of, text_of
from denoised.api.http.bodies import Items, JsonBudget, RequestModel
from denoised.api.http.json_text import read_json
from denoised.chat.calls import NAME_CHARACTER
from denoised.chat.prompts import Chat
from denoised.chat.template import RESERVED_NAMES
from denoised.errors import InvalidRequest
from denoised.grammar.constraints import Constraint, Constraints

log = structlog.get_logger()

_HOSTED = re.compile(
    "web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|computer|"
    "mcp|local_shell|shell|bash|text_editor|memory|apply_patch|tool_search"
)
_MOST_VARIABLES = 16
_LONGEST_VARIABLE = 256
# The fields of a message that hold media beside its content, and the type of part that each is.
MEDIA_FIELDS = {"images": "image", "audio": "audio"}


def _as_object(arguments: Any, info: ValidationInfo) -> Any:
    if not isinstance(arguments, str):
        return arguments
    raw = arguments.encode()
    if isinstance(info.context, JsonBudget):
        info.context.take(raw)
    with suppress(ValueError):
        parsed = read_json(raw.strip() or b"{}")
        if isinstance(parsed, dict):
            return parsed
    # To refuse a call that was cut short would refuse every later turn of its conversation too.
    return {"unparsed_arguments": arguments}


def _plain_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if reserved := RESERVED_NAMES & variables.keys():
        raise ValueError(f"{min(reserved)} is the server's own variable")
    if not isinstance(variables.get("enable_thinking", False), bool | None):
        raise ValueError("enable_thinking must be true or false")
    are_small = all(_is_small_variable(name, value) for name, value in variables.items())
    if len(variables) > _MOST_VARIABLES or not are_small:
        raise ValueError(f"it holds up to {_MOST_VARIABLES} booleans, numbers or short texts")
    return {name: value for name, value in variables.items() if value is not None}


def _is_small_variable(name: str, value: Any) -> bool:
    return not isinstance(value, dict | list) and len(name) + len(str(value)) <= _LONGEST_VARIABLE


def _tool_name(name: str) -> str:
    if not re.fullmatch(NAME_CHARACTER + "{1,256}", name):
        raise ValueError("a name is made of letters, digits and _ . : / -")
    return name


def _tool_choice(choice: Any) -> Any:
    """Gives a named tool, and a list of allowed ones, the flat form of the Responses API."""
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "allowed_tools"}:
            match choice.get("allowed_tools", choice):
                case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
                    named = filter(None, map(_named_tool, tools))
                    return {"type": "allowed_tools", "mode": mode, "tools": list(named)}
        case _ if named_tool := _named_tool(choice):
            return named_tool
    raise ValueError(
        "Input should be auto, none, required, allowed_tools, or a function with a name"
    )


def _named_tool(tool: Any) -> dict[str, str] | None:
    if not isinstance(tool, dict) or tool.get("type", "function") not in ("function", "custom"):
        return None
    match tool.get("function", tool):
        case {"name": str(name)}:
            return {"type": tool.get("type", "function"), "name": name}
    return None


Arguments = Annotated[dict[str, Any], BeforeValidator(_as_object, json_schema_input_type=str)]
Variables = Annotated[dict[str, Any], AfterValidator(_plain_variables)]
ToolChoice = Annotated[
    Literal["auto", "none", "required"] | dict[str, Any], BeforeValidator(_tool_choice)
]
Effort = Literal["none", "instant", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(RequestModel):
    name: Annotated[str, AfterValidator(_tool_name)]
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    defer_loading: bool = False
    """The model is shown it only where a message refers to it, which keeps the cached prompt."""

    def definition(self) -> dict[str, Any]:
        return self.model_dump(include={"name", "description", "parameters"})


class Tool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


class Called(RequestModel):
    name: str
    arguments: Arguments = Field(default_factory=dict)


class Call(RequestModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None
    # Whether a billing line was all that the message held.
    was_billing_line: SkipJsonSchema[bool] = Field(default=False, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _all_in_content(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("function_call"):
            raise ValueError("its function_call belongs in `tool_calls`")
        fields = data | {"was_billing_line": False}
        if data.get("refusal") and not data.get("content"):
            fields["content"] = data["refusal"]
        media = [{"type": kind} for key, kind in MEDIA_FIELDS.items() if data.get(key)]
        if media:
            text = text_of(fields.get("content"))
            fields["content"] = [text, *media] if text else media
        content = fields.get("content")
        if content and data.get("role") in ("system", "developer"):
            fields["content"] = system_text_of(content)
            fields["was_billing_line"] = bool(text_of(content)) and not fields["content"]
        return fields

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        # One by one: a single call into pydantic would hold the GIL for them all.
        fields["tool_calls"] = [call.model_dump() for call in self.tool_calls or ()]
        return {key: value for key, value in fields.items() if value or key == "content"}


class Conversation(RequestModel):
    """The fields that shape a prompt, beside its messages and tools."""

    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Variables = Field(default_factory=dict)
    """Small variables for the template, such as `enable_thinking`."""
    continue_final_message: bool | None = None
    """The reply goes on from a last assistant message, and does not open a new turn."""
    add_generation_prompt: bool | None = None
    """False does the same."""

    def chat(
        self, messages: Sequence[Message], functions: Sequence[Function], effort: Effort | None
    ) -> Chat:
        variables: dict[str, Any] = {}
        if effort is not None:
            variables["enable_thinking"] = effort not in ("none", "instant")
        variables |= self.chat_template_kwargs
        calls = self.calls(functions)
        last = messages[-1]
        continues = self.continue_final_message
        if last.role == "assistant" and not last.tool_calls:
            if continues is None and self.add_generation_prompt is not None:
                continues = not self.add_generation_prompt
        elif continues:
            param = "continue_final_message"
            reason = "the last message must be the assistant's, and have no calls"
            raise InvalidRequest(f"{param}: {reason}", param=param)
        elif self.add_generation_prompt is False:
            variables["add_generation_prompt"] = False
        shown_messages = [message for message in messages if not message.was_billing_line] or [last]
        names = self._allowed_names(functions)
        allowed = [function for function in functions if function.name in names]
        # A model that is shown no tool cannot search for one, and a forced call needs its tool.
        defers = not calls.must_call and not all(function.defer_loading for function in allowed)
        deferred = {each.name: each for each in allowed if each.defer_loading and defers}
        return Chat(
            messages=list(_with_definitions(shown_messages, deferred)),
            tools=[function.definition() for function in allowed if function.name not in deferred],
            later_tools=[function.definition() for function in deferred.values()],
            variables=variables,
            must_call=tuple(calls.tools) if calls.must_call else (),
            continues=continues,
        )

    def calls(self, functions: Sequence[Function]) -> Constraints:
        """Returns the functions that the reply may call, and what binds their arguments."""
        if self.tool_choice == "none":
            return Constraints(answer=None, tools={})
        choice = self.tool_choice
        chosen = choice.get("name") if isinstance(choice, dict) else None
        is_forced = (choice.get("mode") if isinstance(choice, dict) else choice) != "auto"
        allowed = self._allowed_names(functions)
        tools: dict[str, Constraint | None] = {}
        for index, function in enumerate(functions):
            if function.name not in allowed or chosen not in (None, function.name):
                continue
            arguments = None
            if is_forced or function.strict:
                arguments = Constraint(
                    kind="json",
                    value=function.parameters,
                    param=f"tools[{index}]",
                    strict=function.strict,
                )
            tools[function.name] = arguments
        if is_forced and not tools:
            raise InvalidRequest("tool_choice: `tools` has no such function", param="tool_choice")
        return Constraints(
            answer=None,
            tools=tools,
            must_call=is_forced,
            many_calls=self.parallel_tool_calls and chosen is None,
        )

    def _allowed_names(self, functions: Sequence[Function]) -> set[str]:
        if isinstance(self.tool_choice, dict) and "tools" in self.tool_choice:
            return {tool["name"] for tool in self.tool_choice["tools"]}
        return set() if self.tool_choice == "none" else {function.name for function in functions}


def _with_definitions(
    messages: Sequence[Message], deferred: dict[str, Function]
) -> Iterator[dict[str, Any]]:
    """Defines each deferred tool at the first place that says that it is available."""
    undefined = dict(deferred)

    def defined(mention: re.Match[str]) -> str:
        function = undefined.pop(mention[1], None)
        return defining(function.definition()) if function else mention[0]

    for message in messages:
        fields = message.for_template()
        if undefined:
            fields["content"] = AVAILABLE.sub(defined, fields["content"])
        yield fields


def require_content(messages: Sequence[Message]) -> None:
    for index, message in enumerate(messages):
        if message.role not in ("assistant", "tool") and "content" not in message.model_fields_set:
            param = f"messages[{index}].content"
            raise InvalidRequest(f"{param}: Field required", param=param)


def leave_out_tools(kinds: Iterable[str], *, is_any_left: bool) -> None:
    """Logs the types of the hosted tools, or refuses a request that has no other tool."""
    names = set()
    for kind in kinds:
        known = _HOSTED.match(kind)
        names.add(known[0] if known else "other")  # an unknown type is the user's text
    if not names:
        return
    listed = ", ".join(sorted(names))
    if not is_any_left:  # the client would take what the model invents for their results
        message = f"tools: this server can run none of these ({listed}); give functions instead"
        raise InvalidRequest(message, param="tools")
    log.info(f"left out tools that this server cannot run: {listed}")
