"""The names that a client of a running server sees: routes, keys and metrics, but no values."""

import json
import re

from harness.cases import CASES, DATA

TOY = DATA / "toy-canvas.gguf"
AUDIT_FLAGS = {"summary": "--audit-summary", "full": "--audit-full"}

HI = {"messages": [{"role": "user", "content": "Hi"}]}
RAW = {"prompt": "<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"}
TOOL = CASES["call"]["request"]["tools"][0]["function"]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
EXCHANGES = {
    "chat": ("/v1/chat/completions", HI),
    "chat stream": ("/v1/chat/completions", CASES["canvases"]["request"] | STREAM),
    "thought and call": ("/v1/chat/completions", CASES["thought-and-call"]["request"]),
    "call stream": ("/v1/chat/completions", CASES["thought-and-call"]["request"] | STREAM),
    "stop": ("/v1/chat/completions", HI | {"stop": "there", "n": 2}),
    "completion": ("/v1/completions", RAW | {"echo": True}),
    "completion stream": ("/v1/completions", RAW | STREAM),
    "fim": ("/v1/fim/completions", RAW),
    "plain stream": ("/completion", RAW | {"stream": True, "n_predict": 5}),
    "response": ("/v1/responses", {"input": "Hi"}),
    "response stream": (
        "/v1/responses",
        {"input": "Tide in Brest?", "tools": [TOOL | {"type": "function"}], "stream": True},
    ),
    "message": ("/v1/messages", HI | {"max_tokens": 32}),
    "message stream": ("/v1/messages", HI | {"max_tokens": 32, "stream": True}),
    "tokenize": ("/tokenize", {"content": "Hi é", "with_pieces": True}),
    "detokenize": ("/detokenize", {"tokens": [70, 71]}),
    "template": ("/apply-template", CASES["result"]["request"]),
    "invalid": ("/v1/chat/completions", HI | {"temperature": -1}),
    "too long": ("/v1/completions", RAW | {"n_ctx": 8, "max_tokens": 8}),
}


def keys_of(value, prefix=""):
    """Returns the paths of all keys, however deep."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= keys_of(item, prefix)
    elif isinstance(value, dict):
        for name, item in value.items():
            paths |= {prefix + name} | keys_of(item, f"{prefix}{name}.")
    return paths


def names_seen(server):
    """Makes every exchange, and stops the server, so that its audit log is complete."""
    names = {name: _exchange(server, *exchange) for name, exchange in EXCHANGES.items()}
    paths = server.http.get("/openapi.json").json()["paths"]
    names["routes"] = {f"{method} {path}" for path in paths for method in paths[path]}
    names["metrics"] = _metrics(server.http.get("/metrics").text)
    for route in ("/v1/models", "/props", "/memory"):
        names[route] = keys_of(server.http.get(route).json())
    server.stop()
    names["audit"] = set()
    for record in server.records():
        names["audit"] |= keys_of(record, f"{record['event']}: ")
    return names


def _exchange(server, route, body):
    reply = server.http.post(route, json=body | {"seed": 1, "cache_prompt": False})
    media_type = reply.headers["content-type"]
    if media_type.startswith("text/event-stream"):
        payloads = [json.loads(data) for data in re.findall(r"^data: ({.*)", reply.text, re.M)]
    else:
        payloads = reply.json()
    return {f"{reply.status_code} {media_type}", *keys_of(payloads)}


def _metrics(text):
    """Returns each metric's name with the names of its labels."""
    found = set()
    for name, labels in re.findall(r"^([\w:]+)(?:\{(.*)\})? ", text, re.M):
        found.add(" ".join([name, *re.findall(r"(?:^|,)([a-z_]+)=", labels)]))
    return found
