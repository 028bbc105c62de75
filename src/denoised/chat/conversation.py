"""Puts a client's messages into the form that templates expect."""

from typing import Any

from denoised.chat.syntax import Syntax

ChatMessage = dict[str, Any]


def tidy(messages: list[ChatMessage], syntax: Syntax) -> list[ChatMessage]:
    """Merges system messages at the start, names each tool result, and splits off reasoning."""
    system: list[str] = []
    others: list[ChatMessage] = []
    called: dict[str, str] = {}
    for message in messages:
        if message["role"] in ("system", "developer"):
            system.append(message["content"])
            continue
        for call in message.get("tool_calls", ()):
            called[call["id"]] = call["function"]["name"]
        if message["role"] == "tool" and "name" not in message:
            message = message | {"name": called.get(message.get("tool_call_id", ""), "unknown")}
        elif message["role"] == "assistant":
            message = _thought_apart(message, syntax)
        others.append(message)
    return [{"role": "system", "content": "\n\n".join(system)}, *others] if system else others


def without_system(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Turns the system message into user text, for a template that refuses the system role."""
    system, *others = messages
    if others and others[0]["role"] == "user":
        first, *rest = others
        return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
    return [system | {"role": "user"}, *others]


def _thought_apart(message: ChatMessage, syntax: Syntax) -> ChatMessage:
    """Moves reasoning out of the content, where some reasoning formats leave it."""
    for channel in syntax.thoughts:
        if not message["content"].startswith(channel.open):
            continue
        thought, closed, answer = message["content"].partition(channel.close)
        if closed:
            thought = thought.removeprefix(channel.open).removeprefix(channel.label)
            return {"reasoning_content": thought} | message | {"content": answer}
    return message
