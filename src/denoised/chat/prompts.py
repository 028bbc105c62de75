"""Renders a conversation so that all of it is in the prompt, and the model's turn is open."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from denoised.chat.conversation import Abilities, ChatMessage, thought_apart, tidy
from denoised.chat.markers import Markers
from denoised.chat.schemas import Simplifier
from denoised.chat.syntax import Syntax, Turns
from denoised.chat.template import ChatTemplate
from denoised.chat.typescript import declarations
from denoised.errors import InvalidRequest

_TAIL_PARTS, _TAIL_CHARACTERS = 8, 64


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: list[ChatMessage]
    tools: list[dict[str, Any]]  # each has a name, a description and parameters
    variables: dict[str, Any]  # for the template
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
        self._template, self._syntax, self._markers = template, syntax, markers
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
        elif chat.tools:
            messages = [*messages, {"role": "user", "content": _asking_for_json(chat)}]
            if len(messages) > 1 and messages[-2]["role"] == "user":
                text = "\n\n".join(each["content"] for each in messages[-2:])
                messages[-2:] = [messages[-2] | {"content": text}]
        messages = escape(tidy(messages, self._syntax, self._abilities))
        parts = self._template.render_in_parts(messages, variables)
        if self._syntax.turns and any("tool_calls" in each for each in messages):
            parts = list(_balanced(parts, self._syntax.turns))
        return parts + self._prefill(chat, parts) if chat.prefill else parts

    def _begun(self, chat: Chat) -> tuple[str | None, str | None]:
        """The thought and the answer that the reply continues, each None unless it has begun."""
        if not chat.prefill:
            return None, None
        message = thought_apart(chat.prefill, self._syntax)
        thought, answer = message.get("reasoning_content"), message["content"]
        if not self._syntax.thoughts:
            return None, answer
        for channel in self._syntax.thoughts:
            if answer.startswith(channel.open):
                return answer.removeprefix(channel.open).removeprefix(channel.label), None
        return thought, answer if answer or message is not chat.prefill else None

    def _prefill(self, chat: Chat, parts: list[str]) -> list[str]:
        """What follows the opening of the model's turn, which may have opened a thought too."""
        thought, answer = self._markers.escape(list(self._begun(chat)))
        if not self._syntax.thoughts:
            return [answer]
        channel = self._syntax.thoughts[0]
        tail = "".join(part[-_TAIL_CHARACTERS:] for part in parts[-_TAIL_PARTS:]).rstrip()
        is_open = tail.endswith((channel.open + channel.label).rstrip())
        opening = [channel.open, channel.label] if thought is not None and not is_open else []
        closing = [channel.close, channel.padding] if opening or is_open else []
        return [*opening, thought or "", *([] if answer is None else [*closing, answer])]

    def _tool_variables(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        tools = [tool | {"parameters": tool["parameters"] | {"type": "object"}} for tool in tools]
        shown = _simplified(tools) if self._syntax.plain_schemas else tools
        variables: dict[str, Any] = {"tools": [{"type": "function", "function": t} for t in shown]}
        if "tools_ts_str" in self._template.source:
            variables["tools_ts_str"] = declarations(_simplified(tools))
        return variables


def _simplified(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    simplifier, simplified = Simplifier(), []
    for tool in tools:
        parameters, description = simplifier.simplify(tool["parameters"]), tool["description"]
        # No template shows what the schema says of the parameters as a whole.
        if (own := str(parameters.pop("description", ""))) not in description:
            description = own if own.startswith(description) else f"{description}\n{own}"
        simplified.append(tool | {"description": description, "parameters": parameters})
    return simplified


def _asking_for_json(chat: Chat) -> str:
    """What a model with no syntax for calls is told. A grammar holds it to that."""
    if not chat.must_call:
        raise InvalidRequest(
            "tools: this model's chat template has no way to call tools; leave them out, or "
            "force a call with tool_choice",
            param="tools",
        )
    names = set(chat.must_call)
    tools = [json.dumps(tool, ensure_ascii=False) for tool in chat.tools if tool["name"] in names]
    request = "Answer with a function call in JSON, giving its name and its arguments. Functions:"
    return "\n".join([request, *tools])


def _balanced(parts: list[str], turns: Turns) -> Iterator[str]:
    """Mends turns around calls: Gemma's templates close some too early, and others not at all."""
    pattern = re.compile(f"({re.escape(turns.open)}|{re.escape(turns.close)})")
    is_open, closing = False, ""
    for piece in (piece for part in parts for piece in pattern.split(part) if piece):
        if piece == turns.close:
            closing = piece
            continue
        if piece == turns.open:
            yield turns.close * is_open
            is_open = True
        yield piece
        closing = ""  # anything but a new turn goes on in the same one
    yield closing


def _probe(template: ChatTemplate, *, has_calls: bool) -> Abilities:
    def shows(*messages: ChatMessage, order: str) -> bool:
        try:
            prompt = template.render(list(messages), {"enable_thinking": True})
        except InvalidRequest:
            return False
        return "".join(re.findall(f"@([{order}])@", prompt)) == order

    system, user, said = (
        {"role": role, "content": f"@{role[0]}@"} for role in ("system", "user", "assistant")
    )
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
