"""Streams replies from an OpenAI-compatible server, and times them."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from denoised.cli.tables import printable
from denoised.errors import StartupError

Messages = list[dict[str, Any]]

_TEXT_FIELDS = ("reasoning_content", "reasoning", "content")


class BadRequest(StartupError):
    """The server will never take this request."""


@dataclass(kw_only=True)
class TimedReply:
    text: str = ""  # with its thought
    answer: str = ""
    finish_reason: str | None = None
    preset: str | None = None
    first_text_seconds: float | None = None
    seconds: float = 0.0
    usage: dict[str, Any] | None = None


class Client:
    def __init__(self, http: httpx.AsyncClient, root: str, fields: dict[str, Any]) -> None:
        self._http = http
        self._root = root
        self.fields = fields

    async def find_model(self) -> dict[str, Any]:
        """Returns what the server says of its first model, which is the default for requests."""
        listed = await self._optional("/v1/models")
        entry: dict[str, Any] = (listed.get("data") or [{}])[0]
        self.fields.setdefault("model", entry.get("id", "default"))
        return entry

    async def ask(self, messages: Messages, **fields: Any) -> TimedReply:
        body = self.fields | {
            **fields,
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        url = f"{self._root}/v1/chat/completions"
        try:
            return await self._stream(url, body)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise StartupError(f"{url} failed: {str(error) or type(error).__name__}") from None

    async def count_tokens(self, reply: TimedReply) -> int | None:
        """Counts a reply's tokens, from its text if possible: some servers count padding too."""
        if reply.usage and "steps" in reply.usage:  # our server, which counts no padding
            return int(reply.usage["completion_tokens"])
        body = {"content": reply.text, "prompt": reply.text, "add_special_tokens": False}
        found = await self._optional("/tokenize", body)
        if "tokens" in found:
            return len(found["tokens"])
        return (reply.usage or {}).get("completion_tokens")

    async def reserved_memory(self) -> int | None:
        accounting = await self._optional("/memory")
        with suppress(KeyError):
            margin = accounting["memory_safety_margin_bytes"]
            return int(accounting["tracked_total_with_safety_bytes"] - margin)
        return None

    async def _stream(self, url: str, body: dict[str, Any]) -> TimedReply:
        reply = TimedReply()
        chunks = 0
        began = time.perf_counter()
        async with self._http.stream("POST", url, json=body) as response:
            if not response.is_success:
                await response.aread()
                kind = BadRequest if response.status_code in (400, 413) else StartupError
                raise kind(f"{url} failed: {response.status_code} {printable(response.text[:400])}")
            async for line in response.aiter_lines():
                data = line.removeprefix("data:").strip()
                if line.startswith("data:") and data != "[DONE]":
                    _take(reply, json.loads(data), time.perf_counter() - began)
                    chunks += 1
        if not chunks:
            raise ValueError("its reply is not a stream of events")
        reply.seconds = time.perf_counter() - began
        return reply

    async def _optional(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Asks a route that not every server has. Returns {} for any failure."""
        with suppress(httpx.HTTPError, httpx.InvalidURL, ValueError):
            method = "POST" if body else "GET"
            response = await self._http.request(method, self._root + path, json=body, timeout=10)
            found = response.raise_for_status().json()
            if isinstance(found, dict):
                return found
        return {}


def _take(reply: TimedReply, chunk: dict[str, Any], seconds: float) -> None:
    if chunk.get("error"):
        raise ValueError(repr(chunk["error"])[:300])
    reply.usage = chunk.get("usage") or reply.usage
    reply.preset = chunk.get("preset")
    for choice in chunk.get("choices") or []:
        delta = choice.get("delta") or {}
        reply.answer += delta.get("content") or ""
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        text = "".join(delta.get(name) or "" for name in _TEXT_FIELDS)
        if text:
            reply.text += text
            reply.first_text_seconds = reply.first_text_seconds or seconds
