"""Rewrites a tool's JSON Schema into the plain kind that Gemma's template can show."""

import json
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from denoised.chat.effort import checkpoint
from denoised.errors import LimitExceeded

Schema = dict[str, Any]

MOST_NODES = 50_000  # for all tools together; references can multiply a schema's size
MOST_CHARACTERS = 16 << 20
_DEEPEST = 32
_ALSO = "\0also"  # a keyword of our own, for the options of a union that are not shown
# The keywords that the template shows, and those that tell a model nothing.
_SHOWN = {"type", "description", "properties", "required", "items", "nullable"}
_IDLE = {"title", "additionalProperties", "$schema", "$id", "$anchor", "$comment", "discriminator"}
_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number"}


def resolve(root: Schema, reference: str) -> Schema:
    """Returns what a `$ref` points to within the root, or else the empty schema."""
    try:
        found = Registry().resolver_with_root(Resource.opaque(root)).lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


class Simplifier:
    def __init__(self) -> None:
        self._nodes = self._characters = 0
        self._root: Schema = {}

    def simplify(self, schema: Schema) -> Schema:
        self._root = schema
        return _described(self._plain(schema, ("#",), 0))

    def _plain(self, schema: Any, inside: tuple[str, ...], depth: int) -> Schema:
        if not isinstance(schema, dict):
            return {}
        checkpoint()
        self._count(schema)
        plain = {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}
        if isinstance(reference := plain.pop("$ref", None), str):
            if reference in inside or depth > _DEEPEST:  # a recursive type is shown once
                return {"type": "object", "properties": {}}
            resolved = resolve(self._root, reference) | plain
            return self._plain(resolved, (*inside, reference), depth + 1)
        shared: Schema = {}
        for key in ("allOf", "anyOf", "oneOf"):
            if isinstance(options := plain.pop(key, None), list):
                parts = [self._plain(option, inside, depth + 1) for option in options]
                shared = _merged([shared, _merged(parts) if key == "allOf" else _one_of(parts)])
        if isinstance(kinds := plain.get("type"), list):
            del plain["type"]
            plain = _one_of([{"type": kind} for kind in kinds]) | plain
        if isinstance(properties := schema.get("properties"), dict):
            plain["properties"] = {
                k: self._plain(v, inside, depth + 1) for k, v in properties.items()
            }
        if "items" in schema:
            plain["items"] = self._plain(schema["items"], inside, depth + 1)
        return _completed(_merged([shared, plain]))

    def _count(self, schema: Schema) -> None:
        nested = ("properties", "items", "$defs", "definitions", "allOf", "anyOf", "oneOf")
        self._nodes += 1
        self._characters += sum(len(str(v)) for k, v in schema.items() if k not in nested)
        if isinstance(properties := schema.get("properties"), dict):
            self._characters += sum(map(len, properties))
        if self._nodes > MOST_NODES or self._characters > MOST_CHARACTERS:
            raise LimitExceeded(
                f"tools: with references written out, the schemas have over {MOST_NODES} parts "
                f"or {MOST_CHARACTERS} characters",
                param="tools",
            )


def _merged(parts: list[Schema]) -> Schema:
    merged: Schema = {}
    for part in parts:
        old, merged = merged, merged | part
        if isinstance(old.get("properties"), dict) and isinstance(part.get("properties"), dict):
            merged["properties"] = old["properties"] | part["properties"]
        if isinstance(old.get("required"), list) and isinstance(part.get("required"), list):
            merged["required"] = old["required"] + part["required"]
    return merged


def _one_of(options: list[Schema]) -> Schema:
    """Makes one schema of the options, and notes those that the template cannot show in it."""
    checkpoint()
    real = [option for option in options if option.get("type") != "null"]
    objects = [option for option in real if isinstance(option.get("properties"), dict)]
    if objects:
        real = [_either_object(objects), *(each for each in real if "properties" not in each)]
    elif len(real) > 1 and all(isinstance(option.get("enum"), list) for option in real):
        real = [real[0] | {"enum": [value for option in real for value in option["enum"]]}]
    chosen = dict(real[0]) if real else {}
    if any(option.get("type") == "null" for option in options):
        chosen["nullable"] = True
    if others := [each for each in map(_outline, real[1:]) if each != _outline(chosen)]:
        chosen[_ALSO] = others
    return chosen


def _either_object(objects: list[Schema]) -> Schema:
    """An object with the keys of them all. It requires those that each of them does."""
    if len(objects) == 1:
        return objects[0]
    values: dict[str, list[Schema]] = {}
    for each in objects:
        for name, value in each["properties"].items():
            values.setdefault(name, []).append(value)
    needed = [
        set(map(str, own)) if isinstance(own := o.get("required"), list) else set() for o in objects
    ]
    forms = " or ".join("{" + ", ".join(each["properties"]) + "}" for each in objects)
    return {
        "type": "object",
        "description": f"Its keys are either {forms}.",
        "properties": {name: _completed(_one_of(own)) for name, own in values.items()},
        "required": sorted(set.intersection(*needed)),
    }


def _outline(plain: Schema) -> Any:
    if isinstance(properties := plain.get("properties"), dict) and properties:
        return {name: _outline(value) for name, value in properties.items()}
    return (
        [_outline(plain["items"])] if "items" in plain else plain.get("enum") or plain.get("type")
    )


def _completed(plain: Schema) -> Schema:
    if "const" in plain:
        plain["enum"] = [plain.pop("const")]
    if isinstance(values := plain.get("enum"), list) and values:
        plain.setdefault("type", _TYPE_OF.get(type(values[0]), "string"))
    if "properties" in plain:
        plain.setdefault("type", "object")
    if plain.get("type") == "object":  # or the template shows keys like `title` as properties
        plain.setdefault("properties", {})
    return plain


def _described(plain: Schema) -> Schema:
    """Moves the keywords that the template would drop into the descriptions."""
    checkpoint()
    described: Schema = {}
    notes = []
    for key, value in plain.items():
        if key == "properties" and isinstance(value, dict):
            described[key] = {name: _described(own) for name, own in value.items()}
        elif key == "items":
            described[key] = _described(value)
        elif key in _SHOWN or (key == "enum" and plain.get("type") == "string"):
            described[key] = value
        elif key not in _IDLE or (isinstance(value, dict) and key == "additionalProperties"):
            notes.append(_note(key, value))
    if notes:
        described["description"] = " ".join([str(plain.get("description", "")), *notes]).strip()
    return described


def _note(key: str, value: Any) -> str:
    is_plain_text = key in ("format", "pattern") and isinstance(value, str)
    written = value if is_plain_text else json.dumps(value, ensure_ascii=False)
    if name := {_ALSO: "May also be", "enum": "One of"}.get(key):
        return f"{name}: {written}"
    return f"({key}: {written})"
