"""Renders a conversation so that all of it is in the prompt, and the model's turn is open."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from denoised.chat.conversation import Abilities, ChatMessage, thought_apart, tidy
from denoised.chat.images import with_marks_after, with_marks_last
from denoised.chat.markers import Markers
from denoised.chat.plain_schemas import Simplifier
from denoised.chat.syntax import Syntax, Turns
from denoised.chat.template import ChatTemplate
from denoised.chat.typescript import declarations
from denoised.errors import InvalidRequest

# How much of a prompt's end is searched for a thought that the template has opened.
_TAIL_PARTS = 8
_TAIL_CHARACTERS = 64


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: list[ChatMessage]
    tools: list[dict[str, Any]]  # each has a name, a description and parameters
    variables: dict[str, Any]  # for the template
    later_tools: Sequence[dict[str, Any]] = ()  # that a message defines, and not the template
    must_call: tuple[str, ...] = ()  # the reply is a call to one of these tools
    continues: bool | None = None  # a last assistant message; None leaves that to the server

    @property
    def prefill(self) -> ChatMessage | None:
        """The message that the reply continues, if any."""
        last = self.messages[-1]
        is_text = last["role"] == "assistant" and "tool_calls" not in last
        return last if self.continues and is_text else None


class Renderer:
    def __init__(
        self, template: ChatTemplate, syntax: Syntax, markers: Markers, variables: dict[str, Any]
    ) -> None:
        """`variables` are the server's own, which a request's replace."""
        self._template = template
        self._syntax = syntax
        self._markers = markers
        self._variables = variables
        self.has_tools = syntax.calls is not None and "tools" in template.source
        self._abilities = _probe(template, has_calls=syntax.calls is not None)

    def may_think(self, chat: Chat) -> bool:
        return (self._variables | chat.variables).get("enable_thinking") is not False

    def continues_thought(self, chat: Chat) -> bool:
        thought, answer = self._begun(chat)
        return thought is not None and answer is None

    def render(self, chat: Chat) -> list[str]:
        """Returns the prompt in parts. Markers in the user's text stay escaped in them."""
        escape = self._markers.escape
        messages = chat.messages[:-1] if chat.prefill else chat.messages
        variables = escape(self._variables | chat.variables)
        if chat.tools and self.has_tools:
            variables |= escape(self._tool_variables(chat.tools))
        elif chat.must_call:
            messages = _with_user_text(messages, _asking_for_json(chat))
        result_end = self._syntax.result_end
        if result_end:
            messages = [_with_images_last(message) for message in messages]
        messages = escape(tidy(messages, self._syntax, self._abilities))
        parts = self._template.render_in_parts(messages, variables)
        if self._syntax.turns and any("tool_calls" in message for message in messages):
            parts = list(_balanced(parts, self._syntax.turns))
        if result_end:
            parts = with_marks_after(result_end, parts)
        if chat.prefill:
            parts += self._prefill(chat, parts)
        return parts

    def _begun(self, chat: Chat) -> tuple[str | None, str | None]:
        """Returns the thought and the answer that the reply continues, or None for either."""
        if not chat.prefill:
            return None, None
        message = thought_apart(chat.prefill, self._syntax)
        thought = message.get("reasoning_content")
        answer = message["content"]
        if not self._syntax.thoughts:
            return None, answer
        for channel in self._syntax.thoughts:
            if answer.startswith(channel.open):
                return answer.removeprefix(channel.open).removeprefix(channel.label), None
        closed_a_thought = message is not chat.prefill
        if answer or closed_a_thought:
            return thought, answer
        return thought, None

    def _prefill(self, chat: Chat, parts: list[str]) -> list[str]:
        """Returns what follows the opening of the model's turn, which may have opened a thought."""
        thought, answer = self._markers.escape(list(self._begun(chat)))
        if not self._syntax.thoughts:
            return [answer]
        channel = self._syntax.thoughts[0]
        tail = "".join(part[-_TAIL_CHARACTERS:] for part in parts[-_TAIL_PARTS:]).rstrip()
        is_open = tail.endswith((channel.open + channel.label).rstrip())
        prefill = []
        if thought is not None and not is_open:
            prefill += [channel.open, channel.label]
            is_open = True
        prefill.append(thought or "")
        if answer is not None:
            if is_open:
                prefill += [channel.close, channel.padding]
            prefill.append(answer)
        return prefill

    def _tool_variables(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        tools = [tool | {"parameters": tool["parameters"] | {"type": "object"}} for tool in tools]
        takes_typescript = "tools_ts_str" in self._template.source
        simplified = _simplified(tools) if takes_typescript or self._syntax.plain_schemas else []
        shown = simplified if self._syntax.plain_schemas else tools
        variables: dict[str, Any] = {
            "tools": [{"type": "function", "function": tool} for tool in shown]
        }
        if takes_typescript:
            variables["tools_ts_str"] = declarations(simplified)
        return variables


def _simplified(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    simplifier = Simplifier()
    simplified = []
    for tool in tools:
        parameters = simplifier.simplify(tool["parameters"])
        description = tool["description"]
        # No template shows the schema's own description, so that joins the tool's.
        of_schema = str(parameters.pop("description", ""))
        if of_schema.startswith(description):
            description = of_schema
        elif of_schema not in description:
            description += f"\n{of_schema}"
        simplified.append(tool | {"description": description, "parameters": parameters})
    return simplified


def _with_images_last(message: ChatMessage) -> ChatMessage:
    if message["role"] != "tool":
        return message
    return message | {"content": with_marks_last(message["content"])}


def _with_user_text(messages: list[ChatMessage], text: str) -> list[ChatMessage]:
    """Adds a text to the last message if that is a user's, and otherwise as a new one."""
    if messages and messages[-1]["role"] == "user":
        last = messages[-1]
        return [*messages[:-1], last | {"content": f"{last['content']}\n\n{text}"}]
    return [*messages, {"role": "user", "content": text}]


def _asking_for_json(chat: Chat) -> str:
    """Returns the instruction for a model with no syntax for calls. A grammar enforces it."""
    names = set(chat.must_call)
    tools = [json.dumps(tool, ensure_ascii=False) for tool in chat.tools if tool["name"] in names]
    request = "Answer with a function call in JSON, giving its name and its arguments. Functions:"
    return "\n".join([request, *tools])


def _balanced(parts: list[str], turns: Turns) -> Iterator[str]:
    """Mends turns around calls: Gemma's templates close some too early, and others not at all."""
    pattern = re.compile(f"({re.escape(turns.open)}|{re.escape(turns.close)})")
    is_open = False
    closing = ""
    for piece in (piece for part in parts for piece in pattern.split(part) if piece):
        if piece == turns.close:
            closing = piece
            continue
        if piece == turns.open:
            if is_open:
                yield turns.close
            is_open = True
        yield piece
        closing = ""  # anything but a new turn goes on in the same one
    yield closing


def _probe(template: ChatTemplate, *, has_calls: bool) -> Abilities:
    """Renders small chats whose texts are letters like @u@, and sees which letters come out."""

    def shows(*messages: ChatMessage, order: str) -> bool:
        try:
            prompt = template.render(list(messages), {"enable_thinking": True})
        except InvalidRequest:
            return False
        return "".join(re.findall(f"@([{order}])@", prompt)) == order

    system = {"role": "system", "content": "@s@"}
    user = {"role": "user", "content": "@u@"}
    said = {"role": "assistant", "content": "@a@"}
    function = {"name": "f", "arguments": {"x": "@c@"}}
    calls = {"tool_calls": [{"id": "call00000", "type": "function", "function": function}]}
    call = said | calls | {"content": ""}
    result = {"role": "tool", "name": "f", "tool_call_id": "call00000", "content": "@r@"}
    thought = said | {"reasoning_content": "@t@"}
    return Abilities(
        system=shows(system, user, order="s"),
        late_system=shows(user, said, system, user, order="uasu"),
        calls=has_calls and shows(user, call, result, order="cr"),
        text_before_calls=shows(user, said | calls, result, order="acr"),
        thought_without_calls=shows(user, thought, call, result, order="t"),
    )
