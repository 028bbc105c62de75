"""Builds a response item by item, and reports each change as one of the SDK's events."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from denoised.api.dialects.carried_thoughts import carrying
from denoised.api.dialects.logprobs import logprob_entries
from denoised.api.dialects.responses.body import ResponsesBody
from denoised.api.dialects.responses.tools import GivenTool, custom_input
from denoised.api.dialects.timings import prompt_progress, timings
from denoised.api.dialects.writer import Writer, new_id
from denoised.api.errors import openai_error
from denoised.api.framing import Frame
from denoised.api.schemas import Json
from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Text, Thought
from denoised.errors import QueueFull, RequestError
from denoised.serving.events import Event, Finish, Logprob, Part, Status, Usage
from denoised.serving.resolved import ResolvedPrompts

# The fields of a body that its response repeats.
_ECHOED = {
    "instructions",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "tool_choice",
    "top_p",
}


class ResponsesWriter(Writer):
    keeps_parts = True

    def __init__(self, body: ResponsesBody, request: ResolvedPrompts, model: str) -> None:
        self._tools = body.given_tools
        self._carries_thoughts = "reasoning.encrypted_content" in body.include
        self._has_timings = request.format.timings
        self._timings: Json = {}  # for each frame
        self._numbers = count()
        self._items: list[Json] = []
        self._open: Json | None = None  # the message or thought that is being written
        self._logprobs: list[Logprob] = []  # those of the last message
        self._outcome = "completed"
        self._response: Json = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "preset": request.preset,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            "store": False,
            "max_output_tokens": request.generation and request.generation.max_tokens,
            "tools": [_echoed(given) for given in self._tools.values() if given.found_in is None],
            **body.model_dump(include=_ECHOED),
        }

    def whole(self, events: list[Event]) -> Json:
        for event in events:
            list(self.frames(event))  # making the frames builds the response
        return self._response

    def opening(self) -> Iterator[Frame]:
        yield self._frame("created", response=self._response)
        yield self.keep_alive()

    def keep_alive(self) -> Frame:
        return self._frame("in_progress", response=self._response)

    def frames(self, event: Event) -> Iterator[Frame]:
        if self._has_timings and isinstance(event, Status | Usage):
            self._timings = {"timings": timings(event)}
        match event:
            case Part(content=Text(text)):
                yield from self._write("message", text, event.logprobs)
            case Part(content=Thought(text)):
                yield from self._write("reasoning", text)
            case Part(content=ToolCall() as call):
                yield from self._call(call)
            case Part(content=Finish(reason)):
                yield from self._finish(reason)
            case Status(reports_progress=True):
                progress = prompt_progress(event)
                yield self._frame("in_progress", response=self._response, prompt_progress=progress)
            case Usage():
                self._response |= {"status": self._outcome, "usage": _usage(event)}
                yield self._frame(self._outcome, response=self._response)

    def failure(self, error: RequestError) -> Iterator[Frame]:
        body = openai_error(error)
        code = "rate_limit_exceeded" if isinstance(error, QueueFull) else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        yield self._frame("failed", response=self._response)
        # The SDK's type has the details at the top, but it raises only on an `error` key.
        heading = {"type": "error", "sequence_number": next(self._numbers)}
        yield Frame(body["error"] | body | heading, event="error")

    def _finish(self, reason: str) -> Iterator[Frame]:
        if reason == "length":
            self._outcome = "incomplete"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        if not self._open and (reason == "length" or not self._items):
            yield from self._begin("message")  # it stands for a reply of nothing, or a cut call
        yield from self._end(self._outcome)

    def _write(self, kind: str, text: str, logprobs: tuple[Logprob, ...] = ()) -> Iterator[Frame]:
        if not self._open or self._open["type"] != kind:
            yield from self._end("completed")
            yield from self._begin(kind)
        part = self._items[-1]["content"][0]
        part["text"] += text
        self._logprobs += logprobs
        extra = {"logprobs": logprob_entries(logprobs)} if kind == "message" else {}
        yield self._part_frame(f"{part['type']}.delta", delta=text, **extra)

    def _begin(self, kind: str) -> Iterator[Frame]:
        item: Json = {"type": kind, "status": "in_progress", "content": []}
        if kind == "message":
            item |= {"id": new_id("msg"), "role": "assistant"}
            part: Json = {"type": "output_text", "text": "", "annotations": []}
            self._logprobs = []
            part["logprobs"] = logprob_entries(self._logprobs)
        else:
            item |= {"id": new_id("rs"), "summary": []}
            part = {"type": "reasoning_text", "text": ""}
        self._open = item
        self._items.append(item)
        yield self._item_frame("output_item.added", item=item)
        item["content"].append(part)
        yield self._part_frame("content_part.added", part=part)

    def _end(self, status: str) -> Iterator[Frame]:
        item = self._open
        if not item:
            return
        self._open = None
        item["status"] = status
        (part,) = item["content"]
        if item["type"] == "reasoning" and self._carries_thoughts:
            item["encrypted_content"] = carrying(part["text"])
        extra = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        yield self._part_frame(f"{part['type']}.done", text=part["text"], **extra)
        yield self._part_frame("content_part.done", part=part)
        yield self._item_frame("output_item.done", item=item)

    def _call(self, call: ToolCall) -> Iterator[Frame]:
        yield from self._end("completed")
        given = self._tools.get(call.name)
        item: Json = {"call_id": new_id("call"), "name": call.name, "status": "in_progress"}
        if given and given.namespace:
            item |= {"namespace": given.namespace, "name": given.function.name}
        self._items.append(item)
        match given and given.kind:
            case "custom":
                item |= {"type": "custom_tool_call", "id": new_id("ctc")}
                yield from self._call_text("input", custom_input(call))
            case "search":
                del item["name"]
                item |= {"type": "tool_search_call", "id": new_id("ts"), "execution": "client"}
                item["arguments"] = call.parsed_arguments()
                yield self._item_frame("output_item.added", item=item)
            case _:
                item |= {"type": "function_call", "id": new_id("fc")}
                yield from self._call_text("arguments", call.arguments)
        item["status"] = "completed"
        yield self._item_frame("output_item.done", item=item)

    def _call_text(self, key: str, text: str) -> Iterator[Frame]:
        item = self._items[-1]
        item[key] = ""
        yield self._item_frame("output_item.added", item=item)
        item[key] = text
        name = f"{item['type']}_{key}"
        yield self._item_frame(f"{name}.delta", item_id=item["id"], delta=text)
        yield self._item_frame(f"{name}.done", item_id=item["id"], name=item["name"], **{key: text})

    def _part_frame(self, name: str, /, **fields: Any) -> Frame:
        return self._item_frame(name, item_id=self._items[-1]["id"], content_index=0, **fields)

    def _item_frame(self, name: str, /, **fields: Any) -> Frame:
        return self._frame(name, output_index=len(self._items) - 1, **fields)

    def _frame(self, name: str, /, **fields: Any) -> Frame:
        kind = f"response.{name}"
        heading = {"type": kind, "sequence_number": next(self._numbers)}
        return Frame(heading | fields | self._timings, event=kind)


def _echoed(given: GivenTool) -> Json:
    function = given.function
    if given.kind == "custom":
        return {"type": "custom", "name": function.name, "description": function.description}
    if given.kind == "search":
        return {"type": "tool_search", "execution": "client", "parameters": function.parameters}
    return {"type": "function", **function.definition(), "strict": function.strict}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "steps": usage.steps,
    }
