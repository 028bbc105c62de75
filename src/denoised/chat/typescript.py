"""Declares tools in TypeScript, for templates that take them as `tools_ts_str`, as Kimi's do."""

import json
import re
from typing import Any

from denoised.chat.effort import checkpoint
from denoised.chat.schemas import Schema

_NAMES = {"string": "string", "integer": "number", "number": "number", "boolean": "boolean"}


def declarations(tools: list[dict[str, Any]]) -> str:
    """Takes tools whose schemas have been simplified."""
    lines = ["# Tools", "", "## functions", "namespace functions {"]
    for tool in tools:
        lines += _comment(tool, "")
        lines.append(f"type {tool['name']} = (_: {_type(tool['parameters'], '')}) => any;")
    return "\n".join([*lines, "}", ""])


def _type(schema: Schema, indent: str) -> str:
    checkpoint()
    if isinstance(values := schema.get("enum"), list) and values:
        written = " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
    elif isinstance(schema.get("properties"), dict):
        written = _object(schema, indent)
    elif schema.get("type") == "array":
        items = schema.get("items", {})
        note = f" /* {items['description']} */" if items.get("description") else ""
        written = f"Array<{_type(items, indent)}{note}>"
    else:
        written = _NAMES.get(str(schema.get("type")), "any")
    return f"{written} | null" if schema.get("nullable") else written


def _object(schema: Schema, indent: str) -> str:
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    inner, members = indent + "  ", []
    for name, own in schema["properties"].items():
        key = name if re.fullmatch(r"(?!\d)\w+", name) else json.dumps(name, ensure_ascii=False)
        member = f"{inner}{key}{'' if name in required else '?'}: {_type(own, inner)}"
        members.append("\n".join([*_comment(own, inner), member]))
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


def _comment(described: dict[str, Any], indent: str) -> list[str]:
    return [f"{indent}// {line}" for line in str(described.get("description") or "").splitlines()]
