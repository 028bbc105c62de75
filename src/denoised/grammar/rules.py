"""A Lark grammar under construction."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from denoised.chat.syntax import Syntax
from denoised.grammar.checks import marker_name
from denoised.grammar.constraints import Grammar

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class LarkRules:
    """Collects the rules of a grammar. Its methods take and return Lark expressions."""

    def __init__(self, syntax: Syntax, tokens: Collection[str]) -> None:
        """`tokens` are the markers that have a token. The others are written as text."""
        self._markers = {
            marker: marker_name(index)
            for index, marker in enumerate(syntax.markers)
            if marker in tokens
        }
        self._lines = ["TEXT: /(?s:.+)/"]
        self._parts: dict[str, dict[str, Any]] = {}
        self._part_names: dict[str, str] = {}
        self._lazy: dict[str, str] = {}
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"rule_{self._count}"

    def define(self, expression: str, name: str | None = None) -> str:
        name = name or self.new_name()
        self._lines.append(f"{name}: {expression}")
        return name

    def part(self, grammar: dict[str, Any]) -> str:
        """Refers to a grammar of another kind, such as a JSON Schema."""
        name = self._part_names.setdefault(json.dumps(grammar), f"part_{len(self._parts)}")
        self._parts[name] = grammar
        return f"@{name}"

    def marker(self, text: str) -> str:
        return self._markers.get(text) or literal(text)

    def is_token(self, marker: str) -> bool:
        return marker in self._markers

    def text_then(self, marker: str) -> str:
        """Matches any text, up to and including the first occurrence of the marker."""
        if self.is_token(marker):
            return f"TEXT? {self.marker(marker)}"
        return self.lazy(f"{ANY_TEXT} {literal(marker)}")

    def lazy(self, terminals: str) -> str:
        """Matches the shortest text that these terminals do."""
        if terminals not in self._lazy:
            self._lazy[terminals] = self.new_name()
            self.define(terminals, f"{self._lazy[terminals]}[lazy]")
        return self._lazy[terminals]

    def terminal(self, expression: str) -> str:
        """Defines a terminal. Unlike a rule, a terminal may hold the operators & and ~."""
        return self.define(expression, self.new_name().upper())

    def grammar(self) -> Grammar:
        return Grammar("\n".join(self._lines), self._parts)
