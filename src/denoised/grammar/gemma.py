"""Turns a schema into rules for Gemma's tool arguments: {city:<|"|>Oslo<|"|>,days:2}.

What these rules cannot enforce is written as plain JSON, which the parser reads there too.
"""

import json
import re
from typing import Any

from denoised.chat.schemas import ALL_TYPES, Schema, json_type, types_of
from denoised.grammar.formats import REAL_MOMENTS
from denoised.grammar.rules import LarkRules, literal, one_of
from denoised.grammar.schemas import lists_its_keys, nodes
from denoised.grammar.strings import conditions_of

_REFERENCE = re.compile(r"#/(\$defs|definitions)/([\w.-]+)")
_BARE_KEY = r"""[^\s:,{}\[\]"']+"""  # any other is written as a string
_NUMBER = r"/-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?/"  # fits a float
_OF_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_OF_ANY_TYPE = {key for keys in _OF_TYPE.values() for key in keys}
_ASSERTING = _OF_ANY_TYPE | {
    "$ref", "anyOf", "oneOf", "allOf", "enum", "const", "type", "prefixItems",
    "additionalItems", "patternProperties", "minProperties", "maxProperties", "multipleOf",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
}  # fmt: skip
_NULL = '("null" | "None")'  # some of Gemma's templates write it as Python does
_ANY = {"anyOf": [{"type": kind} for kind in (*_OF_TYPE, "number", "boolean", "null")]}


class Arguments:
    def __init__(self, rules: LarkRules, quote: str, root: Schema) -> None:
        self._rules = rules
        self._quote = rules.marker(quote)
        self._root = root
        self._named: dict[str, str] = {}

    def rule(self) -> str:
        if any(map(self._has_unusual_reference, nodes(self._root))):
            return self._rules.part({"json_schema": self._root})
        return self._value(self._root)

    def _has_unusual_reference(self, node: Schema) -> bool:
        """Our rules follow only references to the root's own definitions."""
        if "$id" in node and node is not self._root:
            return True
        return "$ref" in node and not _REFERENCE.fullmatch(str(node["$ref"]))

    def _value(self, node: Any) -> str:
        keys = _asserting_keys(node)
        if not keys:
            return self._once("any", _ANY)
        if keys == {"$ref"}:
            _, section, name = node["$ref"].split("/")
            return self._once(node["$ref"], self._root[section][name])
        if keys == {"anyOf"}:
            return one_of(self._value(option) for option in node["anyOf"] if option is not False)
        return self._typed(node, keys - {"type"}) or self._as_json(node)

    def _typed(self, node: Schema, keys: set[str]) -> str | None:
        """Matches a value whose schema has these keywords besides `type`, if our rules can."""
        kind = node.get("type")
        if not keys and kind == "number":
            return _NUMBER
        if not keys and kind == "null":
            return _NULL
        if isinstance(kind, list) and keys <= _OF_ANY_TYPE:
            return one_of(self._value(_of_one_type(node, name)) for name in kind)
        if keys in ({"enum"}, {"const"}):
            return self._enum(node)
        if not isinstance(kind, str) or kind not in _OF_TYPE or not keys <= _OF_TYPE[kind]:
            return None
        rule_makers = {"string": self._string, "array": self._array, "object": self._object}
        rule = rule_makers[kind](node)
        return self._rules.define(rule) if rule else None

    def _enum(self, node: Schema) -> str | None:
        values = node.get("enum") or [node.get("const")]
        allowed = types_of({"type": node["type"]}) if node.get("type") else ALL_TYPES
        if set(map(json_type, values)) <= allowed - {"array", "object"}:
            return one_of(map(self._constant, values))
        return None

    def _once(self, key: str, node: Any) -> str:
        """Defines the rule for `key` only once, so that it can be recursive."""
        if key not in self._named:
            self._named[key] = self._rules.new_name()
            self._rules.define(self._value(node), self._named[key])
        return self._named[key]

    def _as_json(self, node: Schema) -> str:
        shared = ["x-guidance"]
        if any("$ref" in inner for inner in nodes(node)):
            shared += ["$defs", "definitions"]
        inherited = {key: self._root[key] for key in shared if key in self._root}
        return self._rules.part({"json_schema": node | inherited})

    def _quoted(self, text: str) -> str:
        return f"{self._quote} {text} {self._quote}"

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quoted(literal(value))
        return _NULL if value is None else literal(json.dumps(value))

    def _string(self, node: Schema) -> str:
        conditions = conditions_of(node)
        if not conditions:
            return self._quoted("TEXT?")
        return self._quoted(self._rules.terminal(" & ".join(conditions)))

    def _array(self, node: Schema) -> str | None:
        items = node.get("items", True)
        least = node.get("minItems", 0)
        most = node.get("maxItems")
        if items is False or isinstance(items, list) or most == 0:
            return None
        item = self._rules.define(self._value(items))
        more = ""
        if most != 1:
            fewest_more = max(least - 1, 0)
            most_more = "" if most is None else most - 1
            more = f'("," {item}){{{fewest_more},{most_more}}}'
        optional = "" if least else "?"
        return f'"[" ({item} {more}){optional} "]"'

    def _object(self, node: Schema) -> str | None:
        if lists_its_keys(node):
            return self._members(node["properties"], node.get("required", []))
        values = node.get("additionalProperties", True)
        if node.get("properties") or node.get("required") or values is False:
            return None
        key = f'/{_BARE_KEY}:/ | {self._quoted("TEXT?")} ":"'
        pair = self._rules.define(f"({key}) {self._value(values)}")
        return f'"{{" ({pair} ("," {pair})*)? "}}"'

    def _members(self, properties: Schema, required: list[str]) -> str:
        """Matches the keys in the order of Gemma's template. The rules are built from the last."""
        # Both match the members from one key on: at the object's start, and after another member.
        at_start = '""'
        after_member = '""'
        for name in sorted(properties, key=str.lower, reverse=True):
            if properties[name] is False:
                continue
            key = literal(name) if re.fullmatch(_BARE_KEY, name) else self._quoted(literal(name))
            member = self._rules.define(f'{key} ":" {self._value(properties[name])} {after_member}')
            if name in required:
                at_start = self._rules.define(member)
                after_member = self._rules.define(f'"," {member}')
            else:
                at_start = self._rules.define(f"{member} | {at_start}")
                after_member = self._rules.define(f'"," {member} | {after_member}')
        return f'"{{" {at_start} "}}"'


def _asserting_keys(node: Any) -> set[str]:
    if not isinstance(node, dict):
        return set()
    keys: set[str] = node.keys() & _ASSERTING
    if node.get("allOf") == [{"pattern": REAL_MOMENTS.get(str(node.get("format")))}]:
        keys.remove("allOf")  # `prepared` added it, and our own formats do without it
    return keys


def _of_one_type(node: Schema, kind: str) -> Schema:
    return {key: node[key] for key in _OF_TYPE.get(kind, set()) & node.keys()} | {"type": kind}
