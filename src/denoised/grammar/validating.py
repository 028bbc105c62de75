"""Validates JSON against its whole schema, which a grammar can enforce only in part.

`Validator` runs this module as a child process, with pickles on standard input and output.
"""

import copy
import json
import pickle
import sys
from contextlib import suppress
from decimal import Decimal
from typing import Any, NoReturn

import jsonschema_rs

from denoised.chat.schemas import Schema
from denoised.grammar.children import say_begun
from denoised.grammar.schemas import nodes, searcher
from denoised.host import system

# These keywords do not affect validation, and users often give them values of the wrong type.
_NOTES = ("title", "description", "examples", "default", "deprecated", "$comment")
_OWN_PATTERN = "x-denoised-pattern"
_LONGEST_DETAIL = 300
_OF_EACH_EDITION = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)


class _Pattern:
    """Stands in for `pattern`, as the library refuses common ones of JavaScript, like [\\w-.]."""

    def __init__(self, parent: Schema, pattern: str, path: object) -> None:
        self._pattern = pattern
        self._search = searcher(pattern)

    def validate(self, value: Any) -> None:
        if isinstance(value, str) and self._search and not self._search(value):
            quoted = json.dumps(value, ensure_ascii=False)
            raise ValueError(f"{quoted} does not match {self._pattern}")


def schema_fault(schema: Schema) -> str:
    """Says why nothing can be validated against this schema, or returns ""."""
    try:
        _validator(schema)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return str(error).partition("\n")[0]
    return ""


def first_breach(schema: Schema, text: str) -> tuple[str, str] | None:
    """Returns the keyword that the text breaks, and a description, or None if it is valid."""
    try:
        value = json.loads(text, parse_float=Decimal)  # a double would round, or overflow
    except (ValueError, RecursionError) as error:
        return "type", f"it is not JSON: {error}"
    try:
        _validator(schema).validate(value)
    except jsonschema_rs.ValidationError as error:
        path = ["pattern" if part == _OWN_PATTERN else str(part) for part in error.schema_path]
        # The keyword is logged, so it must not come from a path, which has the user's own names.
        keyword = "pattern" if error.kind.name == _OWN_PATTERN else error.kind.name
        return keyword, f"see #/{'/'.join(path)}: {error.message}"[:_LONGEST_DETAIL]
    return None


def _validator(schema: Schema) -> Any:
    schema = copy.deepcopy(schema)
    for node in nodes(schema):
        for key in _NOTES:
            node.pop(key, None)
        if isinstance(required := node.get("required"), list):  # a repeat would be refused
            node["required"] = list(dict.fromkeys(map(str, required)))
        if searcher(node.get("pattern")):
            node[_OWN_PATTERN] = node.pop("pattern")
    options: dict[str, Any] = {
        "validate_formats": True,
        "retriever": _never_fetch,
        "keywords": {_OWN_PATTERN: _Pattern},
    }
    try:
        return jsonschema_rs.validator_for(schema, **options)
    except (ValueError, jsonschema_rs.ReferencingError):
        # Schemas for older editions of JSON Schema seldom name their edition.
        schema.pop("$schema", None)
        for validator_class in _OF_EACH_EDITION:
            with suppress(ValueError, jsonschema_rs.ReferencingError):
                return validator_class(schema, **options)
        raise


def _never_fetch(uri: str) -> NoReturn:
    """By default the library would read any URL or file that a `$ref` names."""
    raise ValueError("a reference must point into the schema itself")


if __name__ == "__main__":
    sys.set_int_max_str_digits(0)
    system.leave_signals_to_parent()
    say_begun()
    with suppress(EOFError):
        while True:
            pickle.dump(first_breach(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
