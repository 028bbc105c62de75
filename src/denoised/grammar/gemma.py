"""Turns a schema into rules for Gemma's tool arguments: {city:<|"|>Oslo<|"|>,days:2}.

What these rules cannot enforce is written as plain JSON, which the parser reads there too.
"""

import json
import re
from typing import Any

from denoised.chat.schemas import Schema, json_type, types_of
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
_ASSERTING = {
    "$ref", "anyOf", "oneOf", "allOf", "enum", "const", "type", "prefixItems",
    "additionalItems", "patternProperties", "minProperties", "maxProperties", "multipleOf",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
}.union(*_OF_TYPE.values())  # fmt: skip
_NULL = '("null" | "None")'  # some of Gemma's templates write it as Python does
_ANY = {"anyOf": [{"type": kind} for kind in (*_OF_TYPE, "number", "boolean", "null")]}


class Arguments:
    def __init__(self, rules: LarkRules, quote: str, root: Schema) -> None:
        self._rules = rules
        self._quote = rules.marker(quote)
        self._root = root
        self._named: dict[str, str] = {}

    def rule(self) -> str:
        for node in nodes(self._root):
            found = _REFERENCE.fullmatch(str(node.get("$ref")))
            if ("$ref" in node and not found) or ("$id" in node and node is not self._root):
                return self._rules.part({"json_schema": self._root})
        return self._value(self._root)

    def _value(self, node: Any) -> str:
        keys = node.keys() & _ASSERTING if isinstance(node, dict) else set()
        if keys and node.get("allOf") == [{"pattern": REAL_MOMENTS.get(str(node.get("format")))}]:
            keys.remove("allOf")  # `prepared` added it, and our own formats do without it
        if not keys:
            return self._once("any", _ANY)
        if keys == {"$ref"}:
            _, section, name = node["$ref"].split("/")
            return self._once(node["$ref"], self._root[section][name])
        if keys == {"anyOf"}:
            return one_of(self._value(each) for each in node["anyOf"] if each is not False)
        kind = node.get("type")
        if keys == {"type"} and kind == "number":
            return _NUMBER
        if keys == {"type"} and kind == "null":
            return _NULL
        if isinstance(kind, list) and keys - {"type"} <= set().union(*_OF_TYPE.values()):
            return one_of(self._value(_of_one_type(node, each)) for each in kind)
        if keys - {"type"} in ({"enum"}, {"const"}):
            values = node.get("enum") or [node.get("const")]
            kinds = types_of({"type": kind} if kind else {}) - {"array", "object"}
            if all(json_type(value) in kinds for value in values):
                return one_of(map(self._constant, values))
        if isinstance(kind, str) and kind in _OF_TYPE and keys - {"type"} <= _OF_TYPE[kind]:
            own = {"string": self._string, "array": self._array, "object": self._object}[kind](node)
            if own:
                return self._rules.define(own)
        return self._as_json(node)

    def _once(self, key: str, node: Any) -> str:
        """Defines the rule for `key` only once, so that it can be recursive."""
        if key not in self._named:
            self._named[key] = self._rules.new_name()
            self._rules.define(self._value(node), self._named[key])
        return self._named[key]

    def _as_json(self, node: Schema) -> str:
        shared = ["x-guidance"]
        if any("$ref" in each for each in nodes(node)):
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
        return self._quoted(self._rules.terminal(" & ".join(conditions)) if conditions else "TEXT?")

    def _array(self, node: Schema) -> str | None:
        items, least, most = node.get("items", True), node.get("minItems", 0), node.get("maxItems")
        if items is False or isinstance(items, list) or most == 0:
            return None
        item = self._rules.define(self._value(items))
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more if most != 1 else ""}){"?" * (not least)} "]"'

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
        """Matches the keys in the order of Gemma's template. `later` is `first` after a comma."""
        first = later = '""'
        for name in sorted(properties, key=str.lower, reverse=True):
            if properties[name] is False:
                continue
            key = literal(name) if re.fullmatch(_BARE_KEY, name) else self._quoted(literal(name))
            member = self._rules.define(f'{key} ":" {self._value(properties[name])} {later}')
            needed = name in required
            first = self._rules.define(member if needed else f"{member} | {first}")
            later = self._rules.define(f'"," {member}' if needed else f'"," {member} | {later}')
        return f'"{{" {first} "}}"'


def _of_one_type(node: Schema, kind: str) -> Schema:
    return {key: node[key] for key in _OF_TYPE.get(kind, set()) & node.keys()} | {"type": kind}
