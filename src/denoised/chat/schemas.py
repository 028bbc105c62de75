"""The types of JSON Schema."""

from typing import Any

Schema = dict[str, Any]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ALL_TYPES = frozenset(_TYPE_NAMES.values())


def json_type(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def types_of(schema: Schema) -> set[str]:
    """Returns the types that a schema allows, without following its references and unions."""
    named = schema.get("type", [*ALL_TYPES])
    if not isinstance(named, list):
        named = [named]
    types = set(map(str, named))
    if "number" in types:
        types.add("integer")
    if isinstance(values := schema.get("enum"), list):
        types &= set(map(json_type, values))
    if schema.get("nullable") is True:  # as OpenAPI writes it
        types.add("null")
    return types & ALL_TYPES
