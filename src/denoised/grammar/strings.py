"""Terminals for a schema's strings, in syntaxes that do not write them as JSON does."""

from llguidance import regex_to_lark

from denoised.chat.schemas import Schema
from denoised.grammar.checks import fault_of_part
from denoised.grammar.formats import FORMATS
from denoised.grammar.rules import ANY_TEXT, literal, one_of


def conditions_of(schema: Schema) -> list[str]:
    """Returns the terminals that a string of this schema must match."""
    conditions = []
    if "enum" in schema:
        conditions.append(one_of(literal(word) for word in schema["enum"] if isinstance(word, str)))
    if schema.get("minLength") or "maxLength" in schema:
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        conditions.append(f"/(?s:.{{{least},{'' if most is None else int(most)}}})/")
    if "pattern" in schema:
        conditions += searching(schema["pattern"])
    if (name := str(schema.get("format"))) in FORMATS:
        conditions += [f"/{regex_to_lark(pattern)}/" for pattern in FORMATS[name]]
    return conditions


def searching(pattern: str) -> list[str]:
    """A pattern may match anywhere, unless it is anchored. One that cannot be compiled is
    left to the check of the finished call.
    """
    inner = pattern.replace("$|^", "|")
    before, after = ANY_TEXT, ANY_TEXT
    if inner.startswith("^"):
        inner, before = inner[1:], ""
    if inner.endswith("$") and not inner.endswith("\\$"):
        inner, after = inner[:-1], ""
    terminal = f"({before} /({regex_to_lark(inner, 'dw')})/ {after})"
    return [] if fault_of_part({"lark_grammar": f"start: TEXT\nTEXT: {terminal}"}) else [terminal]
