"""Turns a schema into rules for Nemotron's tool arguments, which have a tag for each parameter."""

import copy
from typing import Any

from denoised.chat.branches import Branches
from denoised.chat.schemas import Schema, json_type, types_of
from denoised.chat.tagged import PARAMETER_END, PARAMETER_START
from denoised.grammar.checks import fault_of_part
from denoised.grammar.rules import ANY_TEXT, LarkRules, literal, one_of
from denoised.grammar.schemas import nodes
from denoised.grammar.strings import conditions_of, searching

_END = literal(f"\n{PARAMETER_END}\n")
_NOT_CLOSED = rf'~({ANY_TEXT} "\n{PARAMETER_END}" {ANY_TEXT})'
_AT_ONCE = 64  # llguidance gives a rule this many bits, with which we mark what has been written
# A template writes these as Python does.
_WORDS = {True: "True", False: "False", None: "None"}


class TaggedArguments:
    def __init__(self, rules: LarkRules, root: Schema) -> None:
        self._rules = rules
        self._root = root
        self._branches = Branches(root)

    def rule(self) -> str:
        return one_of(map(self._parameters, self._branches.of(self._root)))

    def _parameters(self, branch: Schema) -> str:
        required = branch.get("required", [])
        others = branch.get("additionalProperties", not branch.get("properties"))
        schemas = dict.fromkeys(required, others or True) | branch.get("properties", {})
        members = []
        for name, schema in schemas.items():
            if value := self._value(schema):
                members.append((f"{_opening(name)} {value}", name in required))
        other = self._other_parameter(branch, others, list(schemas))
        if not members:
            return f"{other}*" if other else '""'
        groups = [members[start : start + _AT_ONCE] for start in range(0, len(members), _AT_ONCE)]
        return " ".join(self._in_any_order(group, other) for group in groups)

    def _other_parameter(self, branch: Schema, others: Any, taken: list[str]) -> str | None:
        """Matches a parameter that the schema allows without naming it."""
        # Each option is the conditions on a name, and the rule for its value.
        options: list[tuple[list[str], str | None]] = [([], self._value(others))]
        for pattern, schema in branch.get("patternProperties", {}).items():
            options.append((searching(pattern), self._value(schema)))
        tags = []
        for conditions, value in options:
            if value:
                free = ["/[^<>\\n]+/", *conditions, *(f"~{literal(name)}" for name in taken)]
                name = self._rules.terminal(" & ".join(free))
                tag = self._rules.terminal(f'"{PARAMETER_START}" {name} ">\\n"')
                tags.append(f"{tag} {value}")
        return one_of(tags) if tags else None

    def _in_any_order(self, members: list[tuple[str, bool]], other: str | None) -> str:
        """Takes each member's rule, and whether it is required. Each comes at most once."""
        name = self._rules.new_name()
        is_complete = "true"
        options = [f"{self._rules.define(other)} {name}::_"] if other else []
        for bit, (member, is_required) in enumerate(members):
            rule = self._rules.define(member)
            options.append(f"{rule} {name}::set_bit({bit}) %if bit_clear({bit})")
            if is_required:
                is_complete = f"and(bit_set({bit}), {is_complete})"
        self._rules.define("\n | ".join([f'"" %if {is_complete}', *options]), f"{name}::_")
        return f"{name}::0x0"

    def _value(self, schema: Any) -> str | None:
        """Matches a value and its closing tag. Returns None if no value is allowed."""
        branches = self._branches.of(schema)
        strings = [conditions_of(branch) for branch in branches if "string" in types_of(branch)]
        if [] in strings:  # any string is allowed, and so any text
            return self._rules.lazy(f"{ANY_TEXT} {_END}")
        options = [self._text(conditions) for conditions in strings]
        types = {kind for branch in branches for kind in types_of(branch)} - {"string"}
        if types:
            part = self._as_json(schema, types)
            if not fault_of_part(part):
                options.append(f"{self._rules.part(part)} {_END}")
        words = {word for branch in branches for word in _words(branch)}
        options += [f"{literal(word)} {_END}" for word in sorted(words)]
        return one_of(options) if options else None

    def _text(self, conditions: list[str]) -> str:
        text = self._rules.terminal(" & ".join([*conditions, _NOT_CLOSED]))
        return self._rules.lazy(f"{text} {_END}")

    def _as_json(self, schema: Schema, types: set[str]) -> dict[str, Any]:
        part: Schema = {"allOf": [copy.deepcopy(schema)], "type": sorted(types)}
        if any("$ref" in node for node in nodes(schema)):
            part["$defs"] = {"root": copy.deepcopy(self._root)}
        for node in nodes(part):
            reference = node.get("$ref")
            if isinstance(reference, str) and reference.startswith("#"):
                node["$ref"] = "#/$defs/root" + reference[1:]
        return {"json_schema": part | {"x-guidance": self._root["x-guidance"]}}


def _opening(name: str) -> str:
    return literal(f"{PARAMETER_START}{name}>\n")


def _words(branch: Schema) -> list[str]:
    """Returns Python's spellings of the booleans and the null that a branch allows."""
    types = types_of(branch)
    allowed = branch.get("enum", list(_WORDS))
    values = [value for value in allowed if value is None or isinstance(value, bool)]
    return [_WORDS[value] for value in values if json_type(value) in types]
