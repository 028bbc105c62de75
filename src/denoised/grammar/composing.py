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
        raise _refusal(constraints.param, fault)
    for constraint in [constraints.answer, *map(constraints.arguments, constraints.tools)]:
        if constraint and constraint.kind == "json":
            _check_schema(constraint)
    return grammar


def _check_schema(constraint: Constraint) -> None:
    if fault := schema_fault(constraint.value):
        message = f"{constraint.param}: it is not a valid JSON Schema"
        raise InvalidRequest(message, param=constraint.param, detail=fault)


def _compose(
    constraints: Constraints, syntax: Syntax, tokens: Collection[str], *, own_values: bool
) -> Grammar:
    """With `own_values`, Gemma's arguments are in its own notation, and otherwise in JSON."""
    rules = LarkRules(syntax, tokens)
    rules.define(_thought(rules, syntax), "thought")
    rules.define(_body(rules, constraints, syntax.calls, own_values=own_values), "body")
    return rules.grammar()


def _thought(rules: LarkRules, syntax: Syntax) -> str:
    """Matches a thought of the first channel. A prompt may have opened one of any channel."""
    endings = []
    for index, channel in enumerate(syntax.thoughts):
        ending = f"{rules.text_then(channel.close)} {literal(channel.padding)}"
        endings.append(rules.define(ending, f"thinking_{index}"))
    if not endings:
        return '""'
    return f"{rules.marker(syntax.thoughts[0].open)} {endings[0]}"


def _body(
    rules: LarkRules, constraints: Constraints, form: CallForm | None, *, own_values: bool
) -> str:
    """Matches what follows the thought: an answer, calls, or both."""
    answer = rules.part(_part(constraints.answer)) if constraints.answer else "TEXT?"
    schemas = {name: _schema(constraints.arguments(name)) for name in constraints.tools}
    if constraints.must_call and not form:
        return one_of(_json_call(rules, name, schema) for name, schema in schemas.items())
    if not form or not schemas:
        return answer

    any_tool = one_of(
        _call(rules, form, name, schema, own_values=own_values) for name, schema in schemas.items()
    )
    call = rules.define(f"{any_tool} {rules.marker(form.close)}")
    calls = _calls(rules, form, call, many=constraints.many_calls)
    if constraints.must_call:
        return calls
    if constraints.answer:
        return f"{answer} | {calls}"
    if form.section:
        return f"TEXT? ({calls})?"
    return f"({rules.text_then(form.open)} {call})* TEXT?"


def _calls(rules: LarkRules, form: CallForm, call: str, *, many: bool) -> str:
    """Matches one call or more. `call` matches what follows a call's opening marker."""
    opening = rules.marker(form.open)
    between = literal("\n" if form.open == JSON_IN_TAGS.open else "")
    calls = f"{opening} {call}"
    if many:
        calls += f" ({between} {opening} {call})*"
    if form.tagged:  # its template ends every call with a line break
        calls += f" {between}?"
    if form.section:
        before, _, after = form.section
        calls = f"{rules.marker(before)} {calls} {rules.marker(after)}"
    return calls


def _schema(constraint: Constraint | None) -> Schema:
    schema = prepared(constraint or _ANY_OBJECT)
    if schema.get("properties") == {} and not schema.get("required"):
        schema.setdefault("additionalProperties", False)  # a function without parameters
    return schema


def _call(rules: LarkRules, form: CallForm, name: str, schema: Schema, *, own_values: bool) -> str:
    """Matches one tool call, without its opening and closing markers."""
    if form.section:
        label = f"{literal(f'functions.{name}:')} /[0-9]{{1,3}}/ {rules.marker(form.section[1])}"
        return f"{label} {rules.part({'json_schema': schema})}"
    if form.tagged:
        opening = literal(f"\n{FUNCTION_START}{name}>\n")
        closing = literal(f"{FUNCTION_END}\n")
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
    part = {"lark_grammar": lark}
    if fault := fault_of_part(part):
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
    os._exit(0)  # the time of an orderly exit would count against --schema-timeout
