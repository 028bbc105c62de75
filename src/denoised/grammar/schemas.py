"""Prepares a JSON Schema for llguidance."""

import copy
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeGuard

import regress

from denoised.chat.schemas import Schema
from denoised.errors import InvalidRequest
from denoised.grammar.checks import fault_of_part
from denoised.grammar.constraints import Constraint
from denoised.grammar.formats import REAL_MOMENTS

Search = Callable[[str], object]

# One layout, so that punctuation is forced and a model cannot fill its reply with spaces.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_KEPT_PATTERNS = 256
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_OF_ITEMS = ("items", "prefixItems", "additionalItems")
_NESTED = (*_OF_ITEMS, "additionalProperties", "anyOf", "oneOf", "allOf")
# For each bound, the direction in which it gets stricter.
_INWARDS = {
    "minimum": math.inf,
    "exclusiveMinimum": math.inf,
    "maximum": -math.inf,
    "exclusiveMaximum": -math.inf,
}
_BOUNDS = ("multipleOf", *_INWARDS)
# With these values, these keywords forbid nothing.
_VACUOUS: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
}
# llguidance supports these keywords, but fails on some values, such as a pattern that looks ahead.
_FRAGILE = {"pattern": "string", "patternProperties": "object", **dict.fromkeys(_BOUNDS, "number")}


def nodes(schema: Any) -> Iterator[Schema]:
    """Yields a schema and those inside it, without following references."""
    if isinstance(schema, list):
        for item in schema:
            yield from nodes(item)
    elif isinstance(schema, dict):
        yield schema
        for key in _MAPS:
            if isinstance(found := schema.get(key), dict):
                yield from nodes(list(found.values()))
        for key in _NESTED:
            yield from nodes(schema.get(key))


def prepared(constraint: Constraint) -> Schema:
    """Returns a schema that compiles.

    Unless the constraint is strict, what cannot be enforced is dropped, and is left to the check of
    the finished answer.
    """
    param = constraint.param
    schema: Schema = copy.deepcopy(constraint.value)
    schema["x-guidance"] = LAYOUT | {"lenient": not constraint.strict}
    for node in nodes(schema):
        for key, values in _VACUOUS.items():
            if key in node and node[key] in values:
                del node[key]
        _guard_large_integers(node, param)
    _close_objects(schema)
    _forbid_impossible_moments(schema)
    if not fault_of_part({"json_schema": schema}):
        return schema
    _drop_unenforceable(schema, constraint)
    if fault := fault_of_part({"json_schema": schema}):
        raise InvalidRequest(f"{param}: the schema cannot be enforced", param=param, detail=fault)
    return schema


def lists_its_keys(node: Schema) -> bool:
    """Whether an object's schema neither requires nor invites keys beyond its `properties`."""
    properties = node.get("properties")
    required = node.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    if not all(isinstance(name, str) and name in properties for name in required):
        return False
    others = node.get("additionalProperties")
    invites_others = others or others == {} or node.keys() & {"patternProperties", "minProperties"}
    return not invites_others


def _guard_large_integers(node: Schema, param: str) -> None:
    """llguidance holds numbers as doubles, and would round these without a word."""
    for key, inwards in _INWARDS.items():
        if _is_rounded(bound := node.get(key)):
            node[key] = math.nextafter(bound, inwards)
    for key in ("const", "enum"):
        if any(map(_is_rounded, _scalars(node.get(key)))):
            message = f"{param}: an integer in its `{key}` is too large to be enforced exactly"
            raise InvalidRequest(f"{message}; write it as a string", param=param)


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _scalars(item)
    else:
        yield value


def _is_rounded(value: Any) -> TypeGuard[int]:
    is_large = type(value) is int and 2**53 < abs(value) < sys.float_info.max
    return is_large and Decimal(repr(float(value))) != value


def _close_objects(schema: Schema) -> None:
    """Forbids unlisted keys, unless several schemas describe one object together."""
    found = list(nodes(schema))
    if any(map(_combines_schemas, found)):
        return
    for node in found:
        if lists_its_keys(node) and node["properties"]:
            node["additionalProperties"] = False


def _combines_schemas(node: Schema) -> bool:
    if "allOf" in node or "oneOf" in node:
        return True
    alternatives = node.keys() & {"anyOf", "$ref", "enum", "const"}
    has_own_keys = "properties" in node or "required" in node
    return len(alternatives) > 1 or (bool(alternatives) and has_own_keys)


def _forbid_impossible_moments(schema: Schema) -> None:
    for node in list(nodes(schema)):
        pattern = REAL_MOMENTS.get(str(node.get("format")))
        others = node.get("allOf", [])
        if pattern and isinstance(others, list):
            node["allOf"] = [*others, {"pattern": pattern}]


def _drop_unenforceable(schema: Schema, constraint: Constraint) -> None:
    param = constraint.param
    for node, key, reason in list(_unenforceable(schema)):
        if constraint.strict:
            message = f"{param}: its `{key}` cannot be enforced; change it, or turn strict off"
            raise InvalidRequest(message, param=param, detail=reason)
        del node[key]
        if key == "patternProperties":  # or the keys that it allowed would be forbidden
            node.pop("additionalProperties", None)


def _unenforceable(schema: Schema) -> Iterator[tuple[Schema, str, str]]:
    """Yields each node and keyword that llguidance fails on, with its reason."""
    for node in nodes(schema):
        for key in node.keys() & _FRAGILE.keys():
            value = node[key]
            if key == "patternProperties" and isinstance(value, dict):
                value = {pattern: {} for pattern in value}
            if not _well_formed(key, value):
                continue
            alone = {"type": _FRAGILE[key], key: value}
            if reason := fault_of_part({"json_schema": alone}):
                yield node, key, reason


def _well_formed(key: str, value: Any) -> bool:
    if _FRAGILE[key] == "number":
        return type(value) in (int, float)
    patterns = [value] if key == "pattern" else value
    return isinstance(patterns, list | dict) and all(map(searcher, patterns))


def searcher(pattern: Any) -> Search | None:
    """Compiles a pattern of JavaScript, which JSON Schema uses, or else one of Python."""
    return _compiled(pattern) if isinstance(pattern, str) else None


@lru_cache(_KEPT_PATTERNS)
def _compiled(pattern: str) -> Search | None:
    with suppress(regress.RegressError):
        return regress.Regex(pattern, flags="u").find
    with suppress(re.error, OverflowError):
        return re.compile(pattern).search
    with suppress(regress.RegressError):  # without the flag, it allows more mistakes
        return regress.Regex(pattern).find
    return None
