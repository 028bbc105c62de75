"""Says in a user's terms why llguidance refused a schema. Its own words name its inner options."""

import re

_WORDINGS = {
    r"oneOf constraints are not supported": "the choices of a `oneOf` may overlap; use `anyOf`",
    r"Invalid type: (.*)": (
        r"\1 is no type; use object, array, string, number, integer, boolean or null"
    ),
    r"Unimplemented keys: \[(.*)\]": r"this server cannot enforce \1",
    r"Unknown format: (.*)": r"this server does not know the format \1; use a `pattern`",
    r"regex parse error:.*error: (.*)": r"a pattern cannot be used: \1",
    r"Pointer '(.*)' does not exist": r"a `$ref` names #\1, which the schema lacks",
    r"Resource '(.*?)' is not present": r"a `$ref` names \1, and this server fetches nothing",
    r"Unsatisfiable schema: anyOf is empty": "an `enum` or a list of choices is empty",
    r"Unsatisfiable schema: required property (.*) is": r"no value can be right for \1",
    r"Unsatisfiable schema: (.*)": r"no value can be right, as \1",
    r"patternProperty regexes (.*) are not disjoint": r"a key could match both \1",
    r"invalid multiple of": "`multipleOf` must be above 0",
}


def reworded(fault: str) -> str:
    for pattern, wording in _WORDINGS.items():
        if found := re.match(pattern, fault, re.DOTALL):
            return found.expand(wording)
    return fault
