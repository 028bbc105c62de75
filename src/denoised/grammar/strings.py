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
        least = int(schema.get("minLength", 0))
        most = schema.get("maxLength")
        conditions.append(f"/(?s:.{{{least},{'' if most is None else int(most)}}})/")
    if "pattern" in schema:
        conditions += searching(schema["pattern"])
    for pattern in FORMATS.get(str(schema.get("format")), []):
        conditions.append(f"/{regex_to_lark(pattern)}/")
    return conditions


def searching(pattern: str) -> list[str]:
    """Returns a terminal for the texts that contain a match of the pattern.

    Returns none if it cannot be compiled, which leaves it to the check of the finished call.
    """
    inner = pattern.replace("$|^", "|")
    before = ANY_TEXT
    after = ANY_TEXT
    if inner.startswith("^"):
        inner = inner[1:]
        before = ""
    if inner.endswith("$") and not inner.endswith("\\$"):
        inner = inner[:-1]
        after = ""
    terminal = f"({before} /({regex_to_lark(inner, 'dw')})/ {after})"
    if fault_of_part({"lark_grammar": f"start: TEXT\nTEXT: {terminal}"}):
        return []
    return [terminal]
