"""The tools of a response. The model sees each as a function, whatever its kind."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from denoised.api.dialects.messages import Function, leave_out_tools
from denoised.api.http.bodies import Items, RequestModel, validated
from denoised.chat.calls import NAME_CHARACTER, ToolCall
from denoised.host import system

SEARCH = "tool_search"  # the name under which the model calls a client's search for more tools

_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The whole input, as plain text"}},
    "required": ["input"],
}

Place = tuple[str | int, ...]


class _Namespace(RequestModel):
    name: Annotated[str, Field(pattern="^" + NAME_CHARACTER + "{1,128}$")]
    tools: Items[dict[str, Any]]


class _InputFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class _Custom(Function):
    """A tool that takes free text."""

    format: _InputFormat = Field(default_factory=_InputFormat)

    def to_function(self) -> Function:
        description = self.description
        if self.format.definition:
            system.warn_once("a custom tool's grammar is shown to the model, but not enforced")
            grammar = f"{self.format.syntax} grammar:\n{self.format.definition}"
            description += f"\n`input` must follow this {grammar}"
        return Function(
            name=self.name,
            description=description,
            parameters=_ONE_STRING,
            defer_loading=self.defer_loading,
        )


class ToolList(RequestModel):
    """An item that brings tools."""

    call_id: str = ""
    tools: Items[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class GivenTool:
    kind: Literal["function", "custom", "search"]
    namespace: str | None
    function: Function
    found_in: int | None  # the index of the item that brought it in mid-conversation


def tools_by_name(
    listed: list[dict[str, Any]], items: list[dict[str, Any]], *, may_be_none: bool
) -> dict[str, GivenTool]:
    """Returns the tools by the name that the model sees. Only one in use twice has a namespace."""
    left_out: set[str] = set()
    found = list(_read(listed, ("tools",), None, left_out))
    has_begun = False
    for index, item in enumerate(items):
        if item.get("type") in ("additional_tools", "tool_search_output"):
            tools = validated(ToolList, item, "input", index).tools
            found += _read(tools, ("input", index, "tools"), index if has_begun else None, left_out)
        elif item.get("role") not in ("system", "developer"):
            has_begun = True
    leave_out_tools(left_out, is_any_left=may_be_none or bool(found))
    unique: dict[tuple[str | None, str], GivenTool] = {}
    for given in found:
        key = given.namespace, given.function.name
        first = unique.get(key)
        if not first or (first.function.defer_loading and first.found_in is None):
            unique[key] = given
    uses = Counter(name for _, name in unique)
    return {
        f"{namespace}__{name}" if namespace and uses[name] > 1 else name: given
        for (namespace, name), given in unique.items()
    }


def custom_input(call: ToolCall) -> str:
    """Returns a custom tool's text, also if the model gave its one argument another name."""
    arguments = call.parsed_arguments()
    match list(arguments.values()):
        case [str(text)]:
            return text
    return str(arguments.get("input", call.arguments))


def _read(
    entries: list[dict[str, Any]], place: Place, found_in: int | None, left_out: set[str]
) -> Iterator[GivenTool]:
    for index, entry in enumerate(entries):
        namespace = None
        tools = [entry]
        if entry.get("type") == "namespace":
            group = validated(_Namespace, entry, *place, index)
            namespace = group.name
            tools = group.tools
        for tool in tools:
            kind: Literal["function", "custom", "search"]
            match tool.get("type", "function"), tool.get("execution"):
                case "function", _:
                    kind, function = "function", validated(Function, tool, *place, index)
                case "custom", _:
                    kind, function = "custom", validated(_Custom, tool, *place, index).to_function()
                case "tool_search", "client":
                    named = tool | {"name": SEARCH}
                    kind, function = "search", validated(Function, named, *place, index)
                case other, _:
                    left_out.add(str(other))
                    continue
            yield GivenTool(kind=kind, namespace=namespace, function=function, found_in=found_in)
