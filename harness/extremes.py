"""Requests that are within every limit and yet costly, sent beside an ordinary one."""

import json
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from denoised.host.footprint import MIB
from harness.ggufs.tiny import write_masked
from harness.routes import GENERATING_ROUTES
from harness.server import PATIENCE, SLOWEST, Server, peak_resident_mib

Json = dict[str, Any]

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_LEAST: dict[str, Json] = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 8},
    RESPONSES: {"input": "Hi", "max_output_tokens": 8},
}
# Like Gemma's, it looks back over all earlier messages at each one.
_QUADRATIC_TEMPLATE = (
    "{% for m in messages %}{% for earlier in messages[:loop.index0] %}"
    "{% if earlier.role == 'tool' %}!{% endif %}{% endfor %}{{ m.content }}{% endfor %}"
)
_MANY = 990_000
_CALL = {"function": {"name": "f", "arguments": "{}"}}
_LETTER_A = 68  # in the tiny model's vocabulary


@dataclass(frozen=True)
class Extreme:
    path: str
    fields: Callable[[], Json]  # made only when it is sent, as some are large
    copies: int = 1
    leaves_after: float = PATIENCE
    vocabulary: int = 320


@dataclass(frozen=True)
class Outcome:
    statuses: set[int]  # 499 where the client left
    health_seconds: float  # the worst wait, here and in the next
    bystander_seconds: float


def _said(text: str, count: int = 1) -> Json:
    return {"messages": [{"role": "user", "content": text}] * count}


def _one_step(tokens: int) -> Json:
    return {"max_tokens": tokens, "block_length": tokens, "diffusion_steps": 1}


KNOWN = {
    "guidance over a long block": Extreme(
        CHAT, lambda: _one_step(400) | {"guidance_scale": 1}, vocabulary=126_464
    ),
    "32 long choices with logprobs": Extreme(
        CHAT, lambda: _one_step(2000) | {"n": 32, "logprobs": True, "top_logprobs": 20}
    ),
    "a million wrong choices": Extreme(CHAT, lambda: {"choice": [1] * _MANY}),
    "a million wrong modalities": Extreme(CHAT, lambda: {"modalities": [1] * _MANY}),
    "a million wrong includes": Extreme(RESPONSES, lambda: {"include": [1] * _MANY}),
    "a million wrong calls": Extreme(
        CHAT, lambda: {"messages": [{"role": "assistant", "tool_calls": [1] * _MANY}]}
    ),
    "64 long stop strings that nearly match": Extreme(
        COMPLETIONS,
        lambda: (
            _one_step(3000)
            | {
                "allowed_token_ids": [_LETTER_A],
                "stop": ["a" * length + "b" * (1024 - length) for length in range(959, 1023)],
            }
        ),
    ),
    "a history of 100,000 calls": Extreme(
        CHAT,
        lambda: {"messages": [{"role": "assistant", "tool_calls": [_CALL] * 100_000}]},
    ),
    "eight 29 MiB chats with an emoji": Extreme(CHAT, lambda: _said("a" * 29 * MIB + "😀"), 8),
    "a 33 MB prompt with an accent": Extreme(CHAT, lambda: _said("a " * 16_500_000 + "é")),
    "four chats of 4,095 messages": Extreme(CHAT, lambda: _said("a", 4095), 4, leaves_after=2),
    "128 slow choices, twice": Extreme(
        CHAT, lambda: SLOWEST | {"n": 128, "max_tokens": 1500}, 2, leaves_after=2
    ),
}


def of_every_field(seed: int) -> Iterator[tuple[str, Extreme]]:
    """Yields each field of the generating routes once, at one of the extremes of its type."""
    rng, seen = random.Random(seed), set[str]()
    for path in _LEAST:
        schema = GENERATING_ROUTES[path].body.model_json_schema()["properties"]
        for name in sorted(schema.keys() - seen):
            seen.add(name)
            value = rng.choice(
                [v for e in schema[name].get("anyOf", [schema[name]]) for v in _ends(e)]
            )
            limit = 8 if name == "request_timeout" else 1 << 20  # the deadline ends the others
            fields = {"request_timeout": 0.2, "max_tokens": limit, "max_output_tokens": limit}
            yield name, Extreme(path, (fields | {name: value}).copy)


def _ends(schema: Json) -> list[Any]:
    match schema.get("type"):
        case "integer" | "number":
            return [schema.get("minimum", -(1 << 62)), schema.get("maximum", 1 << 62)]
        case "boolean":
            return [True, False]
        case "string":
            return schema.get("enum") or ["", "😀" + "a" * 4 * MIB]
        case "array":
            return [[item] * (_MANY // 4) for item in (1, "a", {})]
        case "null":
            return []
    return [{str(key): key for key in range(_MANY // 4)}]


def server_for(folder: Path, vocabulary: int, *flags: object, **options: Any) -> Server:
    keys = {"tokenizer.chat_template": _QUADRATIC_TEMPLATE}
    model = write_masked(folder / "model.gguf", vocabulary=vocabulary, keys=keys)
    return Server(folder, "-m", model, "--memory-limit-mb", 2048, *flags, **options)


def beside_a_bystander(server: Server, extreme: Extreme) -> Outcome:
    """Sends the extreme request, and until it has ended asks for health and for short replies."""
    body = json.dumps(_LEAST[extreme.path] | extreme.fields(), ensure_ascii=False).encode()
    with ThreadPoolExecutor(extreme.copies + 2) as threads:
        sent = [threads.submit(_send, server, extreme, body) for _ in range(extreme.copies)]

        def worst_wait(ask: Callable[[], httpx.Response]) -> float:
            waits = list[float]()
            while not waits or not all(each.done() for each in sent):
                waits.append(ask().raise_for_status().elapsed.total_seconds())
                time.sleep(0.02)
            return max(waits)

        health = threads.submit(worst_wait, lambda: server.http.get("/health"))
        bystander = threads.submit(worst_wait, lambda: server.chat("Hi", max_tokens=4))
        return Outcome({each.result() for each in sent}, health.result(), bystander.result())


def _send(server: Server, extreme: Extreme, body: bytes) -> int:
    url, timeout = server.url + extreme.path, httpx.Timeout(PATIENCE, read=extreme.leaves_after)
    try:
        with httpx.stream("POST", url, content=body, timeout=timeout, verify=False) as response:
            for _ in response.iter_raw():
                pass
            return response.status_code
    except httpx.ReadTimeout:
        return 499


def taken_and_allowed_mib(server: Server) -> tuple[float, float]:
    """Returns the peak resident memory of both processes, and the peak reserved with the margin."""
    memory, both = server.memory(), (psutil.Process(server.process.pid), server.engine)
    allowed = memory["tracked_total_with_safety_mib"] + memory["peak_request_memory_mib"]
    return sum(map(peak_resident_mib, both)), allowed
