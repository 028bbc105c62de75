"""Declares tools in TypeScript, for templates that take them as `tools_ts_str`, as Kimi's do."""

import json
import re
from typing import Any

from denoised.chat.effort import checkpoint
from denoised.chat.schemas import Schema


def declarations(tools: list[dict[str, Any]]) -> str:
    """Takes tools whose schemas have been simplified."""
    lines = ["# Tools", "", "## functions", "namespace functions {"]
    for tool in tools:
        lines += _comment(tool, "")
        lines.append(f"type {tool['name']} = (_: {_type(tool['parameters'], '')}) => any;")
    return "\n".join([*lines, "}", ""])


def _type(schema: Schema, indent: str) -> str:
    checkpoint()
    values = schema.get("enum")
    if isinstance(values, list) and values:
        written = " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
    elif isinstance(schema.get("properties"), dict):
        written = _object(schema, indent)
    elif schema.get("type") == "array":
        items = schema.get("items", {})
        note = f" /* {items['description']} */" if items.get("description") else ""
        written = f"Array<{_type(items, indent)}{note}>"
    elif schema.get("type") == "integer":
        written = "number"
    elif schema.get("type") in ("string", "number", "boolean"):
        written = schema["type"]
    else:
        written = "any"
    return f"{written} | null" if schema.get("nullable") else written


def _object(schema: Schema, indent: str) -> str:
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    inner = indent + "  "
    members = []
    for name, value in schema["properties"].items():
        key = name if re.fullmatch(r"(?!\d)\w+", name) else json.dumps(name, ensure_ascii=False)
        if name not in required:
            key += "?"
        member = f"{inner}{key}: {_type(value, inner)}"
        members.append("\n".join([*_comment(value, inner), member]))
    if not members:
        return "{}"
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"


def _comment(described: dict[str, Any], indent: str) -> list[str]:
    return [f"{indent}// {line}" for line in str(described.get("description") or "").splitlines()]
