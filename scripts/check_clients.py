"""LangChain and LiteLLM against a running toy model.

Usage: .venv/bin/python -m scripts.check_clients      (needs the `clients` and `dev` extras)
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from scripts.support.cases import CASES, DATA
from scripts.support.server import Server

TOOLS = CASES["call"]["request"]["tools"]
COUNT = CASES["canvases"]["expect"]["content"]
TOO_LONG = "x" * 20_000


class Port(BaseModel):
    name: Literal["Brest", "Cork"]


class Tide(BaseModel):
    port: Port
    hour: int = Field(ge=0, le=23)


def raised(call):
    try:
        call()
    except Exception as error:
        return {kind.__name__ for kind in type(error).__mro__}
    return set()


def langchain(url):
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
            "High tide is at noon.",
        )
        for method in ("json_schema", "function_calling"):
            found = model.with_structured_output(Tide, method=method).invoke("Tide in Brest?")
            yield f"structured output, {method}, {name}", type(found), Tide
    yield "too long", "ContextOverflowError" in raised(lambda: chat.invoke(TOO_LONG)), True


def litellm(url):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or it fetches a price list
    import litellm

    litellm.suppress_debug_info = True

    def complete(text, **fields):
        messages = [{"role": "user", "content": text}]
        return litellm.completion("openai/any", messages, api_base=url, api_key="none", **fields)

    yield "completion", complete("Hi").choices[0].message.content, "Hello there!"
    chunks = complete("Count to twelve.", stream=True)
    yield "stream", "".join(chunk.choices[0].delta.content or "" for chunk in chunks), COUNT
    calls = complete("Tide in Cork and Hull?", tools=TOOLS).choices[0].message.tool_calls
    yield "tool calls", [call.function.name for call in calls], ["tide", "tide"]
    yield "thinking", complete("Think anyway.").choices[0].message.reasoning_content, "Hm."
    yield "too long", "ContextWindowExceededError" in raised(lambda: complete(TOO_LONG)), True


def main():
    passed = failed = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), "-m", DATA / "toy-canvas.gguf") as server,
    ):
        for client in (langchain, litellm):
            for name, found, expected in client(f"{server.url}/v1"):
                print(client.__name__, name, "ok" if found == expected else f"gave {found!r}")
                passed, failed = passed + (found == expected), failed + (found != expected)
    print(f"{passed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
