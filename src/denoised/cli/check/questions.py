"""Asks a served model questions with known answers, as its logits may agree and still be wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx

from denoised.cli.bench.prompts import prose
from denoised.cli.tables import printable
from denoised.errors import StartupError

# More than DiffusionGemma's sliding window of 1,024, so that its global layers must do the work.
_DISTANCE_TOKENS = 1500
_REPLY_TOKENS = 128
_SHOWN_CHARACTERS = 80
_WEATHER_TOOL = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@dataclass(frozen=True, kw_only=True)
class Question:
    name: str
    text: str
    expected: str  # a word of the reply, or of the call's arguments
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Answer:
    question: Question
    shown: str  # the start of the reply, or the server's error
    is_right: bool | None  # None if the server refused the question


def questions(longest_context: int, *, knows_tools: bool) -> list[Question]:
    distance = min(_DISTANCE_TOKENS, longest_context // 2)
    return [
        Question(name="A fact", text="What is the capital of France?", expected="Paris"),
        Question(
            name=f"A copy from {distance} tokens back",
            text=f"My dog is called Biscuit.\n\n{prose(distance)}\n\nWhat is my dog called?",
            expected="Biscuit",
        ),
        Question(
            name="A tool call",
            text="What is the weather in Tokyo?",
            expected="Tokyo",
            fields={
                "tools": [{"type": "function", "function": _WEATHER_TOOL}],
                "tool_choice": "auto" if knows_tools else "required",
            },
        ),
    ]


def ask_all(url: str, key: str) -> Iterator[Answer]:
    headers = {"Authorization": f"Bearer {key}"}
    # The server is on loopback: no proxy reaches it, and no certificate names it.
    with httpx.Client(
        base_url=url, headers=headers, timeout=None, verify=False, trust_env=False
    ) as http:
        try:
            longest = http.get("/memory").raise_for_status().json()["largest_context_now"]
            template = http.get("/props").raise_for_status().json()["chat_template_caps"]
            for question in questions(longest, knows_tools=template["supports_tool_calls"]):
                yield _ask(http, question)
        except httpx.HTTPError as error:
            raise StartupError(f"the server failed a question: {error}") from None


def _ask(http: httpx.Client, question: Question) -> Answer:
    body = {
        "messages": [{"role": "user", "content": question.text}],
        "max_tokens": _REPLY_TOKENS,
        "seed": 0,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    response = http.post("/v1/chat/completions", json=body | question.fields)
    if not response.is_success:
        is_refused = response.status_code == httpx.codes.BAD_REQUEST
        reason = printable(response.json()["error"]["message"])
        return Answer(question=question, shown=reason, is_right=None if is_refused else False)
    message = response.json()["choices"][0]["message"]
    text = message["content"] or ""
    calls = [call["function"] for call in message.get("tool_calls") or []]
    called = " ".join(f"{call['name']}({call['arguments']})" for call in calls)
    graded = called if "tools" in question.fields else text
    return Answer(
        question=question,
        shown=repr((called or text)[:_SHOWN_CHARACTERS]),
        is_right=question.expected.lower() in graded.lower(),
    )
