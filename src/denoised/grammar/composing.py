"""The grammar of a whole reply: a thought that is free, then an answer or calls."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from denoised.chat.syntax import JSON_IN_TAGS, CallForm, Syntax
from denoised.errors import InvalidRequest
from denoised.grammar.checks import fault_of, fault_of_part
from denoised.grammar.gemma import Arguments
from denoised.grammar.rules import Rules, literal, one_of
from denoised.grammar.schemas import prepared
from denoised.grammar.structure import Grammar, Shape, Structure

_ANY_OBJECT = Shape("json", {"type": "object"}, "tools")
_PASSED_OVER = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?:#|//).*|/(?:[^/\\\n]|\\.)+/')


def compose(structure: Structure, syntax: Syntax, tokens: Collection[str]) -> Grammar:
    grammar = _compose(structure, syntax, tokens, own_values=True)
    if fault := fault_of(grammar.starting(may_think=True)):
        # Our rules for Gemma do not leave out a branch that nothing can match, as llguidance does.
        grammar = _compose(structure, syntax, tokens, own_values=False)
        fault = fault_of(grammar.starting(may_think=True))
    if fault:
        raise _refusal(structure.answer.param if structure.answer else "tools", fault)
    return grammar


def _compose(
    structure: Structure, syntax: Syntax, tokens: Collection[str], *, own_values: bool
) -> Grammar:
    rules = Rules(syntax, tokens)
    thought = '""'
    for index, channel in reversed(list(enumerate(syntax.thoughts))):
        ending = f"{rules.text_then(channel.close)} {literal(channel.padding)}"
        thought = f"{rules.marker(channel.open)} {rules.define(ending, f'thinking_{index}')}"
    rules.define(thought, "thought")
    answer = rules.part(_part(structure.answer)) if structure.answer else "TEXT?"
    if not (structure.tools and (form := syntax.calls)):
        rules.define(answer, "body")
        return rules.grammar()
    call = rules.define(
        one_of(
            _call(rules, form, name, shape or _ANY_OBJECT, own_values)
            for name, shape in structure.tools.items()
        )
        + f" {rules.marker(form.close)}"
    )
    opening, between = rules.marker(form.open), literal("\n" * (form == JSON_IN_TAGS))
    calls = f"{opening} {call}" + f" ({between} {opening} {call})*" * structure.many_calls
    if structure.must_call:
        rules.define(calls, "body")
    elif structure.answer:
        rules.define(f"{answer} | {calls}", "body")
    else:
        rules.define(f"({rules.text_then(form.open)} {call})* TEXT?", "body")
    return rules.grammar()


def _call(rules: Rules, form: CallForm, name: str, shape: Shape, own_values: bool) -> str:
    """What stands between the markers."""
    schema = prepared(replace(shape, value=shape.value | {"type": "object"}))
    if schema.get("properties") == {} and not schema.get("required"):
        schema.setdefault("additionalProperties", False)  # a function without parameters
    if form != JSON_IN_TAGS and own_values and rules.is_token(form.quote):
        return f"{literal(f'call:{name}')} {Arguments(rules, form.quote, schema).rule()}"
    arguments = rules.part({"json_schema": schema})
    if form != JSON_IN_TAGS:
        return f"{literal(f'call:{name}')} {arguments}"
    before = f'\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
    return rf'{literal(before)} {arguments} "}}\n"'


def _part(shape: Shape) -> dict[str, Any]:
    if shape.kind == "json":
        return {"json_schema": prepared(shape)}
    if shape.kind == "choice":
        lark = f"start: {one_of(map(literal, shape.value))}"
    elif shape.kind == "regex":
        lark = f"start: /{regex_to_lark(shape.value, 'dw')}/"
    else:
        lark = _as_lark(shape)
    if fault := fault_of_part(part := {"lark_grammar": lark}):
        raise _refusal(shape.param, fault)
    return part


def _as_lark(shape: Shape) -> str:
    try:
        lark = any_to_lark(shape.value)
    except Exception as error:  # its parser raises nothing more exact
        raise _refusal(shape.param, str(error)) from None
    # A marker would be dropped from the text, and a mask would keep its block open.
    if "<" in _PASSED_OVER.sub("", lark):
        raise _refusal(shape.param, "it names a special token")
    return lark


def _refusal(param: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"{param}: it cannot be compiled", param=param, detail=reason)
