"""Real clients against running servers: the toy model, and the starter, which has no tool syntax.

Usage: .venv/bin/python -m scripts.check_clients      (needs the `clients` and `dev` extras)
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from harness.cases import CASES, DATA
from harness.server import Server

TOOLS = CASES["call"]["request"]["tools"]
COUNT = CASES["canvases"]["expect"]["content"]
TOO_LONG = "x" * 20_000
QUESTION, ANSWER = {"role": "user", "content": "Tide in Brest?"}, "High tide is at noon."

Checks = Iterator[tuple[str, object, object]]  # what was checked, what came, and what should have


class Port(BaseModel):
    name: Literal["Brest", "Cork"]


class Tide(BaseModel):
    port: Port
    hour: int = Field(ge=0, le=23)


def raised(call: Callable[[], object]) -> set[str]:
    try:
        call()
    except Exception as error:
        return {kind.__name__ for kind in type(error).__mro__}
    return set()


def chat_loop(complete: Callable[..., Any]) -> Checks:
    """Two rounds through a function that takes and returns OpenAI's forms."""
    asked = complete(messages=[QUESTION], tools=TOOLS).choices[0].message
    (call,) = asked.tool_calls
    yield "tool call", json.loads(call.function.arguments), {"port": "Brest"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    reply = complete(messages=[QUESTION, asked, result], tools=TOOLS)
    yield "tool result", reply.choices[0].message.content, ANSWER


def openai_sdk(url: str) -> Checks:
    from openai import OpenAI

    with OpenAI(base_url=url, api_key="none") as client:
        yield from chat_loop(partial(client.chat.completions.create, model="any"))


def anthropic_sdk(url: str) -> Checks:
    from anthropic import Anthropic, beta_tool

    @beta_tool(input_schema=TOOLS[0]["function"]["parameters"])  # the toy knows only this schema
    def tide(port: str) -> str:
        """High tide in a port"""
        ports.append(port)
        return "noon"

    ports: list[str] = []
    with Anthropic(base_url=url.removesuffix("/v1"), api_key="none") as client:
        fields = {"model": "any", "max_tokens": 64, "messages": [QUESTION], "tools": [tide]}
        reply = client.beta.messages.tool_runner(**fields).until_done()
    yield "tool call", ports, ["Brest"]
    yield "tool result", reply.content[0].text, ANSWER


def _agent(url: str, **options: Any) -> Any:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=url, api_key="none")
    return Agent(OpenAIChatModel("any", provider=provider), **options)


def pydantic_ai(url: str) -> Checks:
    def tide(port: str) -> str:
        """High tide in a port"""
        ports.append(port)
        return "noon"

    ports: list[str] = []
    yield "tool result", _agent(url, tools=[tide]).run_sync(QUESTION["content"]).output, ANSWER
    yield "tool call", ports, ["Brest"]


def pydantic_ai_output(url: str) -> Checks:
    yield "output_type", type(_agent(url, output_type=Tide).run_sync("Tide in Cork?").output), Tide


def instructor(url: str) -> Checks:
    """The validator refuses the first call, so the second request holds that call and a result."""
    import instructor
    from openai import OpenAI

    class Doubted(Tide):
        @model_validator(mode="after")
        def not_at_once(self) -> "Doubted":
            rounds.append(self.hour)
            if len(rounds) == 1:
                raise ValueError("look again")
            return self

    rounds: list[int] = []
    with OpenAI(base_url=url, api_key="none") as client:
        fields = {"model": "any", "messages": [QUESTION], "response_model": Doubted}
        found = instructor.from_openai(client).chat.completions.create(**fields, max_retries=2)
    yield "two rounds", (isinstance(found, Doubted), len(rounds)), (True, 2)


def langchain(url: str) -> Checks:
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=url, api_key="none", model="any", max_retries=0)
    yield "invoke", chat.invoke("Hi").content, "Hello there!"
    yield "usage", chat.invoke("Hi").usage_metadata["output_tokens"] > 0, True
    yield "stream", "".join(chunk.content for chunk in chat.stream("Count to twelve.")), COUNT
    replies = chat.batch(["Hi", "Write a billion."])
    yield "batch", [reply.content for reply in replies], ["Hello there!", "1000000000"]
    for name, model in (
        ("chat", chat),
        ("responses", chat.model_copy(update={"use_responses_api": True})),
    ):
        with_tools, question = model.bind_tools(TOOLS), HumanMessage("Tide in Brest?")
        asked = with_tools.invoke([question])
        yield f"tool call, {name}", asked.tool_calls[0]["args"], {"port": "Brest"}
        result = ToolMessage("noon", tool_call_id=asked.tool_calls[0]["id"])
        yield (
            f"tool result, {name}",
            with_tools.invoke([question, asked, result]).text,
            ANSWER,
        )
        for method in ("json_schema", "function_calling"):
            found = model.with_structured_output(Tide, method=method).invoke("Tide in Brest?")
            yield f"structured output, {method}, {name}", type(found), Tide
    yield "too long", "ContextOverflowError" in raised(lambda: chat.invoke(TOO_LONG)), True


def langchain_ollama(url: str) -> Checks:
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_ollama import ChatOllama, OllamaLLM

    fields = {"base_url": url.removesuffix("/v1"), "model": "toy-canvas"}
    chat = ChatOllama(**fields, validate_model_on_init=True)
    yield "invoke", chat.invoke("Hi").content, "Hello there!"
    yield "generate", OllamaLLM(**fields).invoke("Hi"), "Hello there!"
    yield "stream", "".join(chunk.content for chunk in chat.stream("Count to twelve.")), COUNT
    thought = chat.invoke("What is 3 times 4?", reasoning=True).additional_kwargs
    yield "thinking", thought["reasoning_content"], "Three fours make 12, I think."
    with_tools, question = chat.bind_tools(TOOLS), HumanMessage("Tide in Brest?")
    asked = with_tools.invoke([question])
    yield "tool call", asked.tool_calls[0]["args"], {"port": "Brest"}
    result = ToolMessage("noon", tool_call_id=asked.tool_calls[0]["id"])
    yield "tool result", with_tools.invoke([question, asked, result]).text, ANSWER
    yield "structured output", type(chat.with_structured_output(Tide).invoke("Tide?")), Tide


def litellm(url: str) -> Checks:
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or it fetches a price list
    import litellm

    litellm.suppress_debug_info = True

    def complete(text: str, **fields: Any) -> Any:
        messages = [{"role": "user", "content": text}]
        return litellm.completion("openai/any", messages, api_base=url, api_key="none", **fields)

    yield "completion", complete("Hi").choices[0].message.content, "Hello there!"
    chunks = complete("Count to twelve.", stream=True)
    yield "stream", "".join(chunk.choices[0].delta.content or "" for chunk in chunks), COUNT
    calls = complete("Tide in Cork and Hull?", tools=TOOLS).choices[0].message.tool_calls
    yield "tool calls", [call.function.name for call in calls], ["tide", "tide"]
    yield from chat_loop(partial(litellm.completion, "openai/any", api_base=url, api_key="none"))
    yield "thinking", complete("Think anyway.").choices[0].message.reasoning_content, "Hm."
    yield "too long", "ContextWindowExceededError" in raised(lambda: complete(TOO_LONG)), True


def main() -> bool:
    passed = failed = 0
    forcing = pydantic_ai_output, instructor
    looping = openai_sdk, anthropic_sdk, pydantic_ai, langchain, langchain_ollama, litellm
    for model, clients in ((["-m", DATA / "toy-canvas.gguf"], looping + forcing), ([], forcing)):
        with tempfile.TemporaryDirectory() as folder, Server(Path(folder), *model) as server:
            for client in clients:
                for name, found, expected in client(f"{server.url}/v1"):
                    outcome = "ok" if found == expected else f"gave {found!r}"
                    print("toy" if model else "starter", client.__name__, name, outcome)
                    passed, failed = passed + (found == expected), failed + (found != expected)
    print(f"{passed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
