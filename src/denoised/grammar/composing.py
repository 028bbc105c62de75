"""Builds the grammar of a whole reply: unconstrained reasoning, then an answer or tool calls.

`Compiler` runs this module as a child process, with pickles on standard input and output.
"""

import json
import os
import pickle
import re
import sys
from collections.abc import Collection
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from denoised.chat.schemas import Schema
from denoised.chat.syntax import JSON_IN_TAGS, CallForm, Syntax
from denoised.chat.tagged import FUNCTION_END, FUNCTION_START
from denoised.errors import InvalidRequest
from denoised.grammar.checks import fault_of, fault_of_part
from denoised.grammar.children import say_begun
from denoised.grammar.constraints import Constraint, Constraints, Grammar
from denoised.grammar.gemma import Arguments
from denoised.grammar.rules import LarkRules, literal, one_of
from denoised.grammar.schemas import prepared
from denoised.grammar.tagged import TaggedArguments
from denoised.grammar.validating import schema_fault

_ANY_OBJECT = Constraint(kind="json", value={"type": "object"}, param="tools")
_LITERAL_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?:#|//).*|/(?:[^/\\\n]|\\.)+/')
_LONGEST_DETAIL = 600


def compose(constraints: Constraints, syntax: Syntax, tokens: Collection[str]) -> Grammar:
    grammar = _compose(constraints, syntax, tokens, own_values=True)
    if fault := fault_of(grammar.starting(may_think=True)):
        # Fall back to plain JSON: llguidance drops unsatisfiable branches; our Gemma rules do not.
        grammar = _compose(constraints, syntax, tokens, own_values=False)
        fault = fault_of(grammar.starting(may_think=True))
    if fault:
        raise _refusal(constraints.answer.param if constraints.answer else "tools", fault)
    for constraint in filter(
        None, [constraints.answer, *map(constraints.arguments, constraints.tools)]
    ):
        if constraint.kind == "json" and (fault := schema_fault(constraint.value)):
            message = f"{constraint.param}: it is not a valid JSON Schema"
            raise InvalidRequest(message, param=constraint.param, detail=fault)
    return grammar


def _compose(
    constraints: Constraints, syntax: Syntax, tokens: Collection[str], *, own_values: bool
) -> Grammar:
    rules = LarkRules(syntax, tokens)
    thought = '""'
    for index, channel in reversed(list(enumerate(syntax.thoughts))):
        ending = f"{rules.text_then(channel.close)} {literal(channel.padding)}"
        thought = f"{rules.marker(channel.open)} {rules.define(ending, f'thinking_{index}')}"
    rules.define(thought, "thought")
    answer = rules.part(_part(constraints.answer)) if constraints.answer else "TEXT?"
    schemas = {name: _schema(constraints.arguments(name)) for name in constraints.tools}
    if constraints.must_call and not syntax.calls:
        answer = one_of(_json_call(rules, name, schema) for name, schema in schemas.items())
    if not (constraints.tools and (form := syntax.calls)):
        rules.define(answer, "body")
        return rules.grammar()
    each_tool = (_call(rules, form, name, schema, own_values) for name, schema in schemas.items())
    call = rules.define(f"{one_of(each_tool)} {rules.marker(form.close)}")
    opening, between = rules.marker(form.open), literal("\n" * (form.open == JSON_IN_TAGS.open))
    calls = f"{opening} {call}" + f" ({between} {opening} {call})*" * constraints.many_calls
    if form.tagged:  # its template ends every call with a line break
        calls += f" {between}?"
    if form.section:
        calls = f"{rules.marker(form.section[0])} {calls} {rules.marker(form.section[2])}"
    if constraints.must_call:
        rules.define(calls, "body")
    elif constraints.answer:
        rules.define(f"{answer} | {calls}", "body")
    elif form.section:
        rules.define(f"TEXT? ({calls})?", "body")
    else:
        rules.define(f"({rules.text_then(form.open)} {call})* TEXT?", "body")
    return rules.grammar()


def _schema(constraint: Constraint | None) -> Schema:
    schema = prepared(constraint or _ANY_OBJECT)
    if schema.get("properties") == {} and not schema.get("required"):
        schema.setdefault("additionalProperties", False)  # a function without parameters
    return schema


def _call(rules: LarkRules, form: CallForm, name: str, schema: Schema, own_values: bool) -> str:
    """Matches one tool call, without its opening and closing markers."""
    if form.section:
        label = f"{literal(f'functions.{name}:')} /[0-9]{{1,3}}/ {rules.marker(form.section[1])}"
        return f"{label} {rules.part({'json_schema': schema})}"
    if form.tagged:
        opening, closing = literal(f"\n{FUNCTION_START}{name}>\n"), literal(f"{FUNCTION_END}\n")
        return f"{opening} {TaggedArguments(rules, schema).rule()} {closing}"
    if form.open == JSON_IN_TAGS.open:
        return rf'"\n" {_json_call(rules, name, schema)} "\n"'
    if own_values and rules.is_token(form.quote):
        return f"{literal(f'call:{name}')} {Arguments(rules, form.quote, schema).rule()}"
    return f"{literal(f'call:{name}')} {rules.part({'json_schema': schema})}"


def _json_call(rules: LarkRules, name: str, schema: Schema) -> str:
    before = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
    return f'{literal(before)} {rules.part({"json_schema": schema})} "}}"'


def _part(constraint: Constraint) -> dict[str, Any]:
    if constraint.kind == "json":
        return {"json_schema": prepared(constraint)}
    if constraint.kind == "choice":
        # One terminal, as a rule may have only 2,000 alternatives.
        lark = f"start: CHOICE\nCHOICE: {one_of(map(literal, constraint.value))}"
    elif constraint.kind == "regex":
        lark = f"start: /{regex_to_lark(constraint.value, 'dw')}/"
    else:
        lark = _as_lark(constraint)
    if fault := fault_of_part(part := {"lark_grammar": lark}):
        raise _refusal(constraint.param, fault)
    return part


def _as_lark(constraint: Constraint) -> str:
    try:
        lark = any_to_lark(constraint.value)
    except Exception as error:  # its parser raises nothing more exact
        raise _refusal(constraint.param, str(error)) from None
    # Refuse special tokens: a marker is dropped from the text, and a mask never finishes its block.
    if "<" in _LITERAL_OR_COMMENT.sub("", lark):
        raise _refusal(constraint.param, "it names a special token")
    return lark


def _refusal(param: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"{param}: it cannot be compiled", param=param, detail=reason)


if __name__ == "__main__":
    fault_of_part({"json_schema": {}})  # the first use builds a tokeniser
    say_begun()
    try:
        result: object = compose(*pickle.load(sys.stdin.buffer))
    except InvalidRequest as error:
        words = error.detail.replace("<non-verbose/>", "").split()
        error.detail = " ".join(words)[:_LONGEST_DETAIL]
        result = error
    pickle.dump(result, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    os._exit(0)  # an orderly exit would count as compiling
