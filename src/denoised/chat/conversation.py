"""Puts a client's messages into the form that a template can show whole."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from denoised.chat.effort import checkpoint
from denoised.chat.syntax import Syntax

ChatMessage = dict[str, Any]

NO_RESULT = "No result was given."


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a template shows properly. The rest is rewritten for it."""

    system: bool = True
    late_system: bool = True
    calls: bool = True
    text_before_calls: bool = True  # of one message
    thought_without_calls: bool = True


def tidy(messages: list[ChatMessage], syntax: Syntax, can: Abilities) -> list[ChatMessage]:
    """Keeps every text and result in its place, and puts each call just before its result."""
    tidied: list[ChatMessage] = []
    for is_result, run in groupby(_paired(messages), lambda message: "call" in message):
        checkpoint()
        if is_result:
            _add_results(tidied, list(run), can)
        else:
            for message in run:
                _add(tidied, message, syntax, can)
    return [_joined(message) for message in tidied]


def thought_apart(message: ChatMessage, syntax: Syntax) -> ChatMessage:
    """Moves reasoning out of the content, where some reasoning formats leave it."""
    for channel in syntax.thoughts:
        if not message["content"].startswith(channel.open):
            continue
        thought, closed, answer = message["content"].partition(channel.close)
        if closed:
            thought = thought.removeprefix(channel.open).removeprefix(channel.label)
            return {"reasoning_content": thought} | message | {"content": answer}
    return message


def _paired(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Moves each call into its result, as `call`. A call that has no result is given one."""
    call_of_result = _calls_of_results(messages)
    answered = {id(call) for call in call_of_result.values()}
    for index, message in enumerate(messages):
        if index in call_of_result:
            yield message | {"call": call_of_result[index]}
        else:
            yield message
        for call in message.get("tool_calls", ()):
            if id(call) not in answered:
                yield {"role": "tool", "content": NO_RESULT, "call": call}


def _calls_of_results(messages: list[ChatMessage]) -> dict[int, ChatMessage]:
    """Returns the call that each result answers, by the result's index."""
    waiting: dict[str, deque[ChatMessage]] = defaultdict(deque)  # by the calls' ids
    unanswered: dict[int, ChatMessage] = {}  # by identity, the oldest first
    call_of_result = {}
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            calls = message.get("tool_calls", ())
            # An id that is used again names the newer call.
            waiting |= {call["id"]: deque() for call in calls}
            for call in calls:
                waiting[call["id"]].append(call)
                unanswered[id(call)] = call
        elif message["role"] == "tool" and unanswered:
            call_id = message.get("tool_call_id")
            if not call_id:
                call = next(iter(unanswered.values()))
            elif waiting[call_id]:
                call = waiting[call_id].popleft()
            else:
                continue
            if unanswered.pop(id(call), None):
                call_of_result[index] = call
    return call_of_result


def _add(tidied: list[ChatMessage], message: ChatMessage, syntax: Syntax, can: Abilities) -> None:
    role = message["role"]
    text = message["content"]
    last_role = tidied[-1]["role"] if tidied else None
    if role == "tool":
        _write(tidied, "user", _as_result(message.get("name", "a tool"), text))
    elif role in ("system", "developer"):
        is_first = not tidied or (len(tidied) == 1 and last_role == "system")
        is_shown = can.system if is_first else can.late_system
        _write(tidied, "system" if is_shown else "user", text)
    elif role == "assistant":
        message = thought_apart(message, syntax)
        _write(tidied, role, message["content"])
        if thought := message.get("reasoning_content"):
            tidied[-1].setdefault("reasoning_content", []).append(thought)
    elif last_role == "user" and tidied[-1].get("rewritten"):
        # The last message became a user's only by our rewriting, so this one joins it.
        tidied[-1]["content"].append(text)
        del tidied[-1]["rewritten"]
    else:
        tidied.append({"role": role, "content": [text]})
    if role in ("user", "assistant") and "name" in message:
        tidied[-1]["name"] = message["name"]


def _add_results(tidied: list[ChatMessage], results: list[ChatMessage], can: Abilities) -> None:
    calls = [result["call"] for result in results]
    if not can.calls:
        for call in calls:
            _write(tidied, "assistant", json.dumps(call["function"], ensure_ascii=False))
        for call, result in zip(calls, results, strict=True):
            _write(tidied, "user", _as_result(call["function"]["name"], result["content"]))
        return
    # Templates find a result's name by its id, so each call needs an id of its own.
    if len({call["id"] for call in calls} - {""}) < len(calls):
        calls = [call | {"id": f"call{index:05}"} for index, call in enumerate(calls)]
    _write(tidied, "assistant", "")
    if any(tidied[-1]["content"]) and not can.text_before_calls:
        tidied.append({"role": "assistant", "content": []})
        if not can.thought_without_calls and "reasoning_content" in tidied[-2]:
            tidied[-1]["reasoning_content"] = tidied[-2].pop("reasoning_content")
    tidied[-1]["tool_calls"] = calls
    for call, result in zip(calls, results, strict=True):
        named = {"name": call["function"]["name"], "tool_call_id": call["id"]}
        tidied.append({"role": "tool", "content": [result["content"]], **named})


def _write(tidied: list[ChatMessage], role: str, text: str) -> None:
    """Adds to the last message if it has this role: some templates need roles to alternate."""
    if not tidied or tidied[-1]["role"] != role:
        tidied.append({"role": role, "content": []})
    tidied[-1]["content"].append(text)
    tidied[-1]["rewritten"] = True


def _as_result(name: str, text: str) -> str:
    return f"The result of {name}:\n{text}"


def _joined(message: ChatMessage) -> ChatMessage:
    texts = message.keys() & {"content", "reasoning_content"}
    joined = message | {key: "\n\n".join(filter(None, message[key])) for key in texts}
    joined.pop("rewritten", None)
    return joined
