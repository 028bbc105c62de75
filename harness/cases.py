"""Scripted exchanges of a toy model, and what a client must receive for each."""

import json
from pathlib import Path

DATA = Path(__file__).parents[1] / "tests" / "data"
CASES = {case["name"]: case for case in json.loads((DATA / "toy-canvas.cases.json").read_text())}


def ask(sdk, request, *, stream):
    """The reply's choice and usage, as the SDK puts them together."""
    fields = {"model": "any", "messages": request["messages"], "extra_body": request}
    if stream:
        with sdk.chat.completions.stream(
            **fields, stream_options={"include_usage": True}
        ) as events:
            for _ in events:
                pass
            reply = events.current_completion_snapshot
    else:
        reply = sdk.chat.completions.create(**fields)
    return reply.choices[0], reply.usage


def received(choice):
    """In the form of a case's `expect`."""
    message = choice.message
    found = {
        "content": message.content,
        "reasoning_content": getattr(message, "reasoning_content", None),
        "tool_calls": [
            {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
            for call in message.tool_calls or []
        ],
        "finish_reason": choice.finish_reason,
    }
    return {key: value for key, value in found.items() if value}
