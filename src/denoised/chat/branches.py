"""Writes a JSON Schema as a list of alternatives, with no reference or union at their top."""

from collections.abc import Iterator
from typing import Any

from denoised.chat.schema_walk import COMBINATORS, SizeLimit, Trail, combinations
from denoised.chat.schemas import Schema, types_of


class Branches:
    """A branch may allow more than its schema does, where two parts have the same keyword."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._limit = SizeLimit()

    def of(self, schema: Any) -> list[Schema]:
        """Returns the branches of the root, or of a part of it."""
        return self._of(schema, Trail(self._root))

    def _of(self, schema: Any, trail: Trail) -> list[Schema]:
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        self._limit.count(parts=1)
        own = {key: value for key, value in schema.items() if key not in ("$ref", *COMBINATORS)}
        if "const" in own:
            own["enum"] = [own.pop("const")]
        branches = [own]
        for alternatives in self._conditions(schema, trail):
            self._limit.count(parts=len(branches) * len(alternatives))
            branches = [_both(branch, other) for branch in branches for other in alternatives]
        return [branch for branch in branches if types_of(branch)]

    def _conditions(self, schema: Schema, trail: Trail) -> Iterator[list[Schema]]:
        """Yields lists of alternatives. A value must match one of each list."""
        reference = schema.get("$ref")
        if isinstance(reference, str) and (followed := trail.follow(reference)):
            yield self._of(*followed)
        for keyword, parts in combinations(schema):
            of_parts = [self._of(part, trail.deeper()) for part in parts]
            if keyword == "allOf":
                yield from of_parts
            else:
                yield [branch for branches in of_parts for branch in branches]


def _both(one: Schema, other: Schema) -> Schema:
    both = one | other | {"type": sorted(types_of(one) & types_of(other))}
    first = one.get("properties")
    second = other.get("properties")
    if isinstance(first, dict) and isinstance(second, dict):
        shared = {name: {"allOf": [first[name], second[name]]} for name in first.keys() & second}
        both["properties"] = first | second | shared
    if isinstance(one.get("required"), list) and isinstance(other.get("required"), list):
        both["required"] = one["required"] + other["required"]
    return both
