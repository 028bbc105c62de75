"""Follows a schema's references and unions, within bounds: they can multiply its size, or loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from denoised.chat.effort import checkpoint
from denoised.chat.schemas import Schema
from denoised.errors import LimitExceeded

COMBINATORS = ("allOf", "anyOf", "oneOf")

_MOST_PARTS = 50_000
_MOST_CHARACTERS = 16 << 20
_DEEPEST = 32


@dataclass(frozen=True)
class Trail:
    """The way from a schema's root to one of its parts."""

    root: Schema
    references: tuple[str, ...] = ()  # those that were followed
    depth: int = 0

    def deeper(self) -> "Trail":
        return Trail(self.root, self.references, self.depth + 1)

    def follow(self, reference: str) -> "tuple[Schema, Trail] | None":
        """Returns a `$ref`'s target and the trail to it, or None if it loops or lies too deep."""
        if reference in self.references or self.depth > _DEEPEST:
            return None
        trail = Trail(self.root, (*self.references, reference), self.depth + 1)
        return _resolve(self.root, reference), trail


class SizeLimit:
    """Counts what a walk has written out, and refuses the request once that is too much."""

    def __init__(self) -> None:
        self._parts = 0
        self._characters = 0

    def count(self, *, parts: int, characters: int = 0) -> None:
        checkpoint()
        self._parts += parts
        self._characters += characters
        if self._parts > _MOST_PARTS or self._characters > _MOST_CHARACTERS:
            raise LimitExceeded(
                f"tools: with references and unions written out, the schemas have over "
                f"{_MOST_PARTS} parts or {_MOST_CHARACTERS} characters",
                param="tools",
            )


def combinations(schema: Schema) -> Iterator[tuple[str, list[Any]]]:
    """Yields each combinator that a schema has, with the schemas that it combines."""
    for keyword in COMBINATORS:
        if isinstance(parts := schema.get(keyword), list):
            yield keyword, parts


def _resolve(root: Schema, reference: str) -> Schema:
    """Returns what a `$ref` points to within the root, or else the empty schema."""
    try:
        found = Registry().resolver_with_root(Resource.opaque(root)).lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}
