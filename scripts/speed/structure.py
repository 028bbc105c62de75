"""Steps for the same reply, free and under a schema, on smol-masked. Then the cost of compiling.

Usage: .venv/bin/python -m scripts.speed.structure
"""

import json
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from scripts.starter.held_out import PREDICTABLE
from scripts.support.server import Server

TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
PAIRS = [("name", "Ada"), ("city", "Oslo"), ("colour", "red"), ("animal", "fox")]
COPIES = [
    f"Repeat exactly: {json.dumps({key: value, 'count': count})}"
    for count, (key, value) in enumerate(PAIRS, 3)
]


def schema_of(value):
    if isinstance(value, dict):
        properties = {key: schema_of(each) for key, each in value.items()}
        return {"type": "object", "properties": properties, "required": list(value)}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0]) if value else {}}
    return {"type": TYPES[type(value)]}


def ask(server, question, **fields):
    reply = server.chat(question, max_tokens=64, **fields).raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["usage"]["steps"]


def compare(server):
    """Only a question whose free reply is JSON has a schema to compare with."""
    for question in [each for each in PREDICTABLE if re.search("JSON", each)] + COPIES:
        text, free = ask(server, question)
        with suppress(json.JSONDecodeError):
            value = json.loads(text)
            bound, steps = ask(server, question, json_schema=schema_of(value))
            same = "the same" if json.loads(bound) == value else f"another: {bound}"
            print(f"{free} steps free, {steps} under the schema; {text} is {same}")


def compiling(server):
    for name, word in (("The first grammar", "a"), ("A new one", "b"), ("A cached one", "b")):
        began = time.perf_counter()
        ask(server, "Hi", json_schema={"const": word})
        print(f"{name}: {1000 * (time.perf_counter() - began):.0f} ms")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), "-m", "smol-masked") as starter,
    ):
        compiling(starter)
        compare(starter)
