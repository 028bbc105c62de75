"""Rewrites a tool's JSON Schema into the plain kind that Gemma's template can show."""

import json
from typing import Any

from denoised.chat.effort import checkpoint
from denoised.chat.schema_walk import COMBINATORS, SizeLimit, Trail, combinations
from denoised.chat.schemas import Schema, json_type

_ALSO = "\0also"  # a keyword of our own, for the options of a union that are not shown
_DEFINITIONS = ("$defs", "definitions")
_NESTED = ("properties", "items", *_DEFINITIONS, *COMBINATORS)
# The keywords that the template shows, and those that tell a model nothing.
_SHOWN = {"type", "description", "properties", "required", "items", "nullable"}
_IDLE = {"title", "additionalProperties", "$schema", "$id", "$anchor", "$comment", "discriminator"}


class Simplifier:
    """Simplifies the schemas of one request, which share a limit on their size."""

    def __init__(self) -> None:
        self._limit = SizeLimit()

    def simplify(self, schema: Schema) -> Schema:
        return _described(self._plain(schema, Trail(schema, references=("#",))))

    def _plain(self, schema: Any, trail: Trail) -> Schema:
        if not isinstance(schema, dict):
            return {}
        self._limit.count(parts=1, characters=_own_characters(schema))
        plain = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
        reference = plain.pop("$ref", None)
        if isinstance(reference, str):
            followed = trail.follow(reference)
            if not followed:  # a recursive type is shown once
                return {"type": "object", "properties": {}}
            target, trail = followed
            return self._plain(target | plain, trail)

        inner = trail.deeper()
        combined = []
        for keyword, parts in combinations(schema):
            plain_parts = [self._plain(part, inner) for part in parts]
            combined.append(_merged(plain_parts) if keyword == "allOf" else _one_of(plain_parts))
        for keyword in COMBINATORS:
            plain.pop(keyword, None)
        if isinstance(kinds := plain.get("type"), list):
            del plain["type"]
            plain = _one_of([{"type": kind} for kind in kinds]) | plain
        if isinstance(properties := schema.get("properties"), dict):
            plain["properties"] = {
                name: self._plain(value, inner) for name, value in properties.items()
            }
        if "items" in schema:
            plain["items"] = self._plain(schema["items"], inner)
        return _completed(_merged([*combined, plain]))


def _own_characters(schema: Schema) -> int:
    """Returns the length of a schema's text, without the schemas inside it."""
    length = sum(len(str(value)) for key, value in schema.items() if key not in _NESTED)
    if isinstance(properties := schema.get("properties"), dict):
        length += sum(map(len, properties))
    return length


def _merged(parts: list[Schema]) -> Schema:
    merged: Schema = {}
    for part in parts:
        old = merged
        merged = old | part
        if isinstance(old.get("properties"), dict) and isinstance(part.get("properties"), dict):
            merged["properties"] = old["properties"] | part["properties"]
        if isinstance(old.get("required"), list) and isinstance(part.get("required"), list):
            merged["required"] = old["required"] + part["required"]
    return merged


def _one_of(options: list[Schema]) -> Schema:
    """Makes one schema of the options, and notes those that the template cannot show in it."""
    checkpoint()
    real = [option for option in options if option.get("type") != "null"]
    is_nullable = len(real) < len(options)
    objects = [option for option in real if isinstance(option.get("properties"), dict)]
    if objects:
        real = [_either_object(objects), *(option for option in real if "properties" not in option)]
    elif len(real) > 1 and all(isinstance(option.get("enum"), list) for option in real):
        real = [real[0] | {"enum": [value for option in real for value in option["enum"]]}]
    chosen = dict(real[0]) if real else {}
    if is_nullable:
        chosen["nullable"] = True
    others = [outline for outline in map(_outline, real[1:]) if outline != _outline(chosen)]
    if others:
        chosen[_ALSO] = others
    return chosen


def _either_object(objects: list[Schema]) -> Schema:
    """Returns an object with the keys of them all, which requires those that all require."""
    if len(objects) == 1:
        return objects[0]
    values: dict[str, list[Schema]] = {}
    required_sets = []
    forms = []
    for schema in objects:
        for name, value in schema["properties"].items():
            values.setdefault(name, []).append(value)
        required = schema.get("required")
        required_sets.append(set(map(str, required)) if isinstance(required, list) else set())
        forms.append("{" + ", ".join(schema["properties"]) + "}")
    return {
        "type": "object",
        "description": f"Its keys are either {' or '.join(forms)}.",
        "properties": {name: _completed(_one_of(options)) for name, options in values.items()},
        "required": sorted(set.intersection(*required_sets)),
    }


def _outline(plain: Schema) -> Any:
    """Returns a short form of a schema, such as {"name": "string"} or ["integer"]."""
    properties = plain.get("properties")
    if isinstance(properties, dict) and properties:
        return {name: _outline(value) for name, value in properties.items()}
    if "items" in plain:
        return [_outline(plain["items"])]
    return plain.get("enum") or plain.get("type")


def _completed(plain: Schema) -> Schema:
    """Adds the `type` and the `properties` that the template expects."""
    if "const" in plain:
        plain["enum"] = [plain.pop("const")]
    values = plain.get("enum")
    if isinstance(values, list) and values:
        kind = json_type(values[0])
        plain.setdefault("type", kind if kind in ("boolean", "integer", "number") else "string")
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
    if key == _ALSO:
        return f"May also be: {written}"
    if key == "enum":
        return f"One of: {written}"
    return f"({key}: {written})"
