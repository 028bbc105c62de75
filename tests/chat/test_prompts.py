"""What reaches a template."""

from datetime import datetime
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from denoised.chat.markers import Markers
from denoised.chat.plain_schemas import Simplifier
from denoised.chat.prompts import Chat, Renderer
from denoised.chat.syntax import GEMMA, syntax_of
from denoised.chat.template import ChatTemplate
from denoised.errors import LimitExceeded
from harness.llama_source import llama_source


class Stop(BaseModel):
    port: str = Field(description="Where")
    next: "Stop | None" = None


class Trip(BaseModel):
    stops: list[Stop]
    speed: Literal[1, 2]
    mode: Literal["sail"]
    note: str | int | None = None


def test_what_pydantic_writes_becomes_plain():
    plain = Simplifier().simplify(Trip.model_json_schema())
    assert not any(word in str(plain) for word in ("$ref", "$defs", "anyOf", "const"))
    fields = plain["properties"]
    stop = fields["stops"]["items"]["properties"]
    assert (stop["port"]["type"], stop["port"]["description"]) == ("string", "Where")
    assert (stop["next"]["type"], stop["next"]["nullable"]) == ("object", True)
    assert (fields["speed"]["description"], fields["mode"]["enum"]) == ("One of: [1, 2]", ["sail"])
    assert (fields["note"]["type"], fields["note"]["nullable"]) == ("string", True)
    assert "integer" in fields["note"]["description"]


def test_a_list_of_types_and_all_of():
    schema = {
        "allOf": [{"properties": {"a": {"type": ["null", "number"]}}}, {"properties": {"b": True}}]
    }
    assert Simplifier().simplify(schema) == {
        "type": "object",
        "properties": {"a": {"type": "number", "nullable": True}, "b": {}},
    }


def test_references_that_multiply_are_refused():
    levels = {
        str(i): {"properties": {k: {"$ref": f"#/$defs/{i + 1}"} for k in "abcdef"}}
        for i in range(12)
    }
    with pytest.raises(LimitExceeded, match="tools"):
        Simplifier().simplify({"$defs": levels, "$ref": "#/$defs/0"})


@pytest.mark.parametrize(
    ("reference", "kind"),
    [
        ("#/$defs/a~1b", "integer"),
        ("#/$defs/c%20d", "string"),
        ("#/$defs/list/anyOf/1", "boolean"),
        *(
            (each, None)
            for each in ("#/$defs/x", "#/$defs/list/anyOf/x", "#/type/0/a", "other.json")
        ),
    ],
)
def test_a_reference_is_a_json_pointer_and_one_that_leads_nowhere_is_passed_over(reference, kind):
    shared = {"a/b": {"type": "integer"}, "c d": {"type": "string"}}
    shared["list"] = {"anyOf": [{}, {"type": "boolean"}]}
    schema = {"type": "object", "$defs": shared, "properties": {"p": {"$ref": reference}}}
    assert Simplifier().simplify(schema)["properties"]["p"].get("type") == kind


def test_a_union_of_objects_shows_the_keys_of_both_also_at_the_root():
    def pet(kind, key):
        properties = {"kind": {"const": kind}, key: {"type": "integer"}}
        return {"properties": properties, "required": list(properties)}

    either = {"anyOf": [{"type": "string"}, pet("cat", "lives"), pet("dog", "tricks")]}
    nested = Simplifier().simplify({"properties": {"pet": either}})["properties"]["pet"]
    root = Simplifier().simplify(either | {"properties": {"age": {"type": "number"}}})
    assert list(root["properties"]) == ["kind", "lives", "tricks", "age"]
    assert list(nested["properties"]) == ["kind", "lives", "tricks"]
    for plain in (nested, root):
        assert (plain["type"], plain["required"]) == ("object", ["kind"])
        assert plain["properties"]["kind"]["enum"] == ["cat", "dog"]
        assert "{kind, lives} or {kind, tricks}" in plain["description"]
        assert "string" in plain["description"]


BOUNDED = {
    "description": "All of them.",
    "properties": {
        "depth": {"type": "integer", "minimum": 3, "maximum": 97, "default": 41},
        "day": {"type": "string", "format": "date", "description": "When."},
        "codes": {"type": "array", "items": {"type": "string", "pattern": r"^\d+$"}, "maxItems": 5},
        "level": {"anyOf": [{"enum": [11, 12]}, {"type": "null"}], "description": "How far."},
    },
    "required": ["depth"],
}


def declared(kind):
    tool = {"name": "dive", "description": "Dives.", "parameters": BOUNDED}
    template, syntax = ChatTemplate(kind), GEMMA if "<|turn>" in kind else syntax_of(kind)
    chat = Chat(messages=[{"role": "user", "content": "Hi"}], tools=[tool], variables={})
    return "".join(Renderer(template, syntax, Markers({}), {}).render(chat))


def test_gemma_is_told_the_keywords_that_its_template_drops():
    prompt = declared((llama_source() / "models/templates/google-gemma-4-31B-it.jinja").read_text())
    for words in (
        "(minimum: 3) (maximum: 97) (default: 41)",
        "When. (format: date)",
        r"(pattern: ^\d+$)",
        "(maxItems: 5)",
        "How far. One of: [11, 12]",
        "Dives.\nAll of them.",
    ):
        assert words in prompt


def test_a_template_that_takes_its_tools_as_typescript_gets_them():
    assert declared("{# <|tool_call_begin|> #}{{ tools_ts_str }}").splitlines() == [
        "# Tools",
        "",
        "## functions",
        "namespace functions {",
        "// Dives.",
        "// All of them.",
        "type dive = (_: {",
        "  // (minimum: 3) (maximum: 97) (default: 41)",
        "  depth: number,",
        "  // When. (format: date)",
        "  day?: string,",
        "  // (maxItems: 5)",
        r"  codes?: Array<string /* (pattern: ^\d+$) */>,",
        "  // How far. One of: [11, 12]",
        "  level?: number | null",
        "}) => any;",
        "}",
    ]


def test_a_template_knows_the_date_under_llama_cpps_names():
    rendered = ChatTemplate("{{ date_string }}/{{ datetime }}").render([])
    assert rendered == datetime.now().strftime("%d %b %Y/%b %d %Y")
