"""Prepares a JSON Schema for llguidance."""

import copy
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, TypeGuard

import regress

from denoised.chat.schemas import Schema
from denoised.errors import InvalidRequest
from denoised.grammar.checks import fault_of_part
from denoised.grammar.constraints import Constraint
from denoised.grammar.formats import REAL_MOMENTS

# One layout, so that punctuation is forced and a model cannot fill its reply with spaces.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_OF_ITEMS = ("items", "prefixItems", "additionalItems")
_NESTED = (*_OF_ITEMS, "additionalProperties", "anyOf", "oneOf", "allOf")
_INWARDS = {
    **dict.fromkeys(("minimum", "exclusiveMinimum"), math.inf),
    **dict.fromkeys(("maximum", "exclusiveMaximum"), -math.inf),
}
_BOUNDS = ("multipleOf", *_INWARDS)
_VACUOUS: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
}
# llguidance supports these keywords, but fails on some values, such as a pattern that looks ahead.
_FRAGILE = {"pattern": "string", "patternProperties": "object", **dict.fromkeys(_BOUNDS, "number")}


def nodes(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from nodes(each)
    elif isinstance(schema, dict):
        yield schema
        for key in _MAPS:
            if isinstance(found := schema.get(key), dict):
                yield from nodes(list(found.values()))
        for key in _NESTED:
            yield from nodes(schema.get(key))


def prepared(constraint: Constraint) -> Schema:
    """Returns a schema that compiles. Unless strict, it drops what cannot be enforced.

    That is left to the check of the finished answer.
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
    for node in list(nodes(schema)):
        pattern, others = REAL_MOMENTS.get(str(node.get("format"))), node.get("allOf", [])
        if pattern and isinstance(others, list):
            node["allOf"] = [*others, {"pattern": pattern}]
    if fault := fault_of_part({"json_schema": schema}):
        for node, key, reason in list(_unenforceable(schema)):
            if constraint.strict:
                message = f"{param}: its `{key}` cannot be enforced; change it, or turn strict off"
                raise InvalidRequest(message, param=param, detail=reason)
            del node[key]
            if key == "patternProperties":  # or the keys that it allowed would be forbidden
                node.pop("additionalProperties", None)
        fault = fault_of_part({"json_schema": schema})
    if fault:
        raise InvalidRequest(f"{param}: the schema cannot be enforced", param=param, detail=fault)
    return schema


def lists_its_keys(node: Schema) -> bool:
    """Whether an object's schema neither requires nor invites keys beyond its `properties`."""
    properties, required = node.get("properties"), node.get("required", [])
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and not node.get("additionalProperties")
        and node.get("additionalProperties") != {}
        and not node.keys() & {"patternProperties", "minProperties"}
    )


def _guard_large_integers(node: Schema, param: str) -> None:
    """llguidance holds numbers as doubles, and would round these without a word."""
    for key, inwards in _INWARDS.items():
        if _is_rounded(bound := node.get(key)):
            node[key] = math.nextafter(bound, inwards)
    for key in ("const", "enum"):
        values = [node.get(key)]
        for value in values:
            if isinstance(value, list | dict):
                values += value.values() if isinstance(value, dict) else value
            elif _is_rounded(value):
                message = f"{param}: an integer in its `{key}` is too large to be enforced exactly"
                raise InvalidRequest(f"{message}; write it as a string", param=param)


def _is_rounded(value: Any) -> TypeGuard[int]:
    is_large = type(value) is int and 2**53 < abs(value) < sys.float_info.max
    return is_large and Decimal(repr(float(value))) != value


def _close_objects(schema: Schema) -> None:
    """Forbids unlisted keys, unless several schemas describe one object together."""
    found = list(nodes(schema))
    structural = {"properties", "required", "anyOf", "$ref", "enum", "const"}
    for node in found:
        own = node.keys() & structural
        if node.keys() & {"allOf", "oneOf"} or (own - {"properties", "required"} and len(own) > 1):
            return
    for node in found:
        if lists_its_keys(node) and node["properties"]:
            node["additionalProperties"] = False


def _unenforceable(schema: Schema) -> Iterator[tuple[Schema, str, str]]:
    for node in nodes(schema):
        for key in node.keys() & _FRAGILE.keys():
            value = node[key]
            if key == "patternProperties" and isinstance(value, dict):
                value = {pattern: {} for pattern in value}
            alone = {"json_schema": {"type": _FRAGILE[key], key: value}}
            if _well_formed(key, value) and (reason := fault_of_part(alone)):
                yield node, key, reason


def _well_formed(key: str, value: Any) -> bool:
    if _FRAGILE[key] == "number":
        return type(value) in (int, float)
    patterns = [value] if key == "pattern" else value
    return isinstance(patterns, list | dict) and all(map(searcher, patterns))


def searcher(pattern: Any) -> Callable[[str], object] | None:
    """Compiles a pattern of JavaScript, which JSON Schema uses, or else one of Python."""
    with suppress(regress.RegressError, TypeError):
        return regress.Regex(pattern, flags="u").find
    with suppress(re.error, TypeError, OverflowError):
        return re.compile(pattern).search
    with suppress(regress.RegressError, TypeError):  # without the flag, it allows more mistakes
        return regress.Regex(pattern).find
    return None
