"""Writes a JSON Schema as a list of alternatives, with no reference or union at their top."""

from typing import Any

from denoised.chat.calls import json_type
from denoised.chat.effort import checkpoint
from denoised.chat.schemas import MOST_NODES, Schema, resolve
from denoised.errors import LimitExceeded

ALL_TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_DEEPEST = 32


class Branches:
    """A branch may allow more than its schema does, where two parts have the same keyword."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._nodes = 0

    def of(self, schema: Any, inside: tuple[str, ...] = ()) -> list[Schema]:
        """`inside` are the references that led here."""
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        own = {key: value for key, value in schema.items() if key not in _COMBINING}
        if "const" in own:
            own["enum"] = [own.pop("const")]
        found = [own]
        for part in self._parts(schema, inside):
            self._count(len(found) * len(part))
            found = [_both(one, other) for one in found for other in part]
        return [branch for branch in found if types_of(branch)]

    def _parts(self, schema: Schema, inside: tuple[str, ...]) -> list[list[Schema]]:
        """Returns lists of alternatives. A value must match one of each list."""
        self._count(1)
        parts, reference = [], schema.get("$ref")
        if isinstance(reference, str) and reference not in inside and len(inside) < _DEEPEST:
            parts.append(self.of(resolve(self._root, reference), (*inside, reference)))
        if isinstance(every := schema.get("allOf"), list):
            parts += [self.of(part, inside) for part in every]
        for key in ("anyOf", "oneOf"):
            if isinstance(options := schema.get(key), list):
                parts.append([branch for option in options for branch in self.of(option, inside)])
        return parts

    def _count(self, nodes: int) -> None:
        checkpoint()
        self._nodes += nodes
        if self._nodes > MOST_NODES:
            message = f"tools: with its unions written out, a schema has over {MOST_NODES} parts"
            raise LimitExceeded(message, param="tools")


def types_of(branch: Schema) -> set[str]:
    named = branch.get("type", [*ALL_TYPES])
    types = {str(kind) for kind in (named if isinstance(named, list) else [named])}
    if "number" in types:
        types.add("integer")
    if isinstance(values := branch.get("enum"), list):
        types &= set(map(json_type, values))
    if branch.get("nullable") is True:  # as OpenAPI writes it
        types.add("null")
    return types & ALL_TYPES


def _both(one: Schema, other: Schema) -> Schema:
    both = one | other | {"type": sorted(types_of(one) & types_of(other))}
    first, second = one.get("properties"), other.get("properties")
    if isinstance(first, dict) and isinstance(second, dict):
        shared = {name: {"allOf": [first[name], second[name]]} for name in first.keys() & second}
        both["properties"] = first | second | shared
    if isinstance(one.get("required"), list) and isinstance(other.get("required"), list):
        both["required"] = one["required"] + other["required"]
    return both
