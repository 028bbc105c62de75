"""What a request demands of its reply, and the grammar that this is compiled to."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Constraint:
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str  # the field that an error names
    strict: bool = False


@dataclass(frozen=True, kw_only=True)
class Constraints:
    answer: Constraint | None  # None is any text
    tools: dict[str, Constraint | None]  # the arguments of each; None is any object
    must_call: bool = False
    many_calls: bool = True

    @property
    def binds(self) -> bool:
        return bool(self.answer or any(self.tools.values()))

    @property
    def param(self) -> str:
        """The field that an error about the whole grammar names."""
        return self.answer.param if self.answer else "tools"

    def arguments(self, tool: str) -> Constraint | None:
        """Returns the constraint on a tool's arguments: an object, whatever its schema says."""
        given = self.tools.get(tool)
        if given is None:
            return None
        return replace(given, value=given.value | {"type": "object"})


@dataclass(frozen=True)
class Grammar:
    rules: str  # Lark, with a rule for each state in which a reply may start
    parts: dict[str, dict[str, Any]]  # the user's own grammars, which the rules call by name

    def starting(self, *, inside_thought: int | None = None, may_think: bool = False) -> str:
        """Returns the grammar for llguidance. `inside_thought` is the open channel's index."""
        start = "thought? body" if may_think else "body"
        if inside_thought is not None:
            start = f"thinking_{inside_thought} body"
        parts = [{"name": name, **part} for name, part in self.parts.items()]
        return json.dumps({"grammars": [{"lark_grammar": f"start: {start}\n{self.rules}"}, *parts]})
