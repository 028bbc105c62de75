"""Any call that a family's template writes is parsed back, and a forced call may be that one."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from denoised.chat.calls import ToolCall
from denoised.chat.parser import ParseOptions, ReplyParser
from denoised.chat.tagged import signature_of
from denoised.grammar.composing import compose
from denoised.grammar.constraints import Constraint, Constraints
from denoised.grammar.validating import first_breach
from denoised.models.description import describe
from denoised.serving.model import Model
from denoised.settings import Settings
from harness.ggufs.tiny import write_masked
from harness.llama_source import llama_source
from tests.support.fuzzing import with_examples

TEMPLATES = {
    "gemma": "google-gemma-4-31B-it",
    "qwen": "Qwen-Qwen3-0.6B",
    "nemotron": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nemotron, with no tokens for its tags": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
}
AWKWARD = [*"\"'\\{}[,:\n <1", "é🎉", "None", "true", "</function>", "<parameter=x y"]
texts = st.lists(st.sampled_from(AWKWARD), max_size=4).map("".join)
# With no quotes, a string that spells a value of another allowed type has two readings.
words = texts.map("a{}".format)
numbers = st.floats(-1e6, 1e6).map(lambda number: round(number, 3) + 0.0)
STRING, NULL = {"type": "string"}, {"type": "null"}
STRINGS = {"type": "array", "items": STRING}
POINT = {"type": "object", "properties": {"x": {"type": "number"}, "y": STRING}, "required": ["y"]}
KINDS = [
    (STRING, texts),
    ({"type": "integer"}, st.integers(-(10**9), 10**9)),
    ({"type": "integer", "minimum": 3, "maximum": 40}, st.integers(3, 40)),
    ({"type": "number"}, numbers),
    ({"type": "boolean"}, st.booleans()),
    ({"type": ["boolean", "null"]}, st.booleans() | st.none()),
    ({"anyOf": [STRING, NULL]}, words | st.none()),
    ({"anyOf": [STRING, STRINGS]}, words | st.lists(texts, max_size=2)),
    ({"enum": ["1", "true", "a b"]}, st.sampled_from(["1", "true", "a b"])),
    ({"enum": [1, 2, None]}, st.sampled_from([1, 2, None])),
    (STRING | {"minLength": 2, "maxLength": 3}, st.text("a\n<", min_size=2, max_size=3)),
    (STRINGS, st.lists(texts, max_size=3)),
    ({"$ref": "#/$defs/point"}, st.builds(lambda x, y: {"x": x, "y": y}, numbers, texts)),
    ({"type": ["string", "null"], "maxLength": 2}, st.text("ab", max_size=2) | st.none()),
    (STRING | {"pattern": r"^[A-Z]{2}\d$"}, st.from_regex("[A-Z]{2}[0-9]", fullmatch=True)),
    (STRING | {"format": "date"}, st.dates().map(str)),
    (STRING | {"format": "uuid"}, st.uuids().map(str)),
    (
        STRING | {"format": "ipv6"},
        st.ip_addresses(v=6).filter(lambda a: not a.ipv4_mapped).map(str),
    ),
]


@st.composite
def calls(draw, kinds):
    """A tool's schema, and arguments that are valid under it."""
    names = draw(st.lists(st.sampled_from(["a", "B", "file_path", "x-y", "é>"]), unique=True))
    chosen = {name: draw(st.sampled_from(kinds)) for name in names}
    given_names = [name for name in names if draw(st.booleans())]
    schema = {
        "type": "object",
        "properties": {name: own for name, (own, _) in chosen.items()},
        "required": [name for name in given_names if draw(st.booleans())],
        "$defs": {"point": POINT},
    }
    schema = json.loads(json.dumps(schema))  # as in a request, no two parts are one object
    return schema, {name: draw(chosen[name][1]) for name in given_names}


class Family:
    def __init__(self, path, template):
        self.model = Model(describe(path), Settings(chat_template_file=template))
        self.matchers = self.model.text_tools().matchers

    def written(self, name, arguments):
        """The tokens of the call as the template writes it into a history."""
        call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        prompt = self.model.template.render([{"role": "user", "content": "Hi"}, turn])
        form = self.model.syntax.calls
        text = prompt[prompt.index(form.open) : prompt.rindex(form.close)] + form.close
        return self.model.tokenizer.encode(text, add_bos=False)

    def parsed(self, tokens, name, schema):
        parsing = ParseOptions(calls="many", tools={name: signature_of(schema)})
        parser = ReplyParser(self.model.tokenizer, self.model.syntax, parsing)
        return parser.feed(tokens) + parser.finish()

    def forces(self, tokens, name, schema):
        forced = Constraints(
            answer=None,
            tools={name: Constraint(kind="json", value=schema, param="tools[0]", strict=True)},
            must_call=True,
        )
        grammar = compose(forced, self.model.syntax, self.model.tokenizer.markers.tokens)
        matcher = self.matchers.matcher(grammar.starting())
        return all(map(matcher.accept, [*tokens, min(self.model.traits.end_tokens)]))


@pytest.fixture(scope="module")
def family_called(tmp_path_factory, toy_file):
    @cache
    def load(name):
        tags = [] if "no tokens" in name else ["<tool_call>", "</tool_call>"]
        path = write_masked(tmp_path_factory.mktemp("family") / "m.gguf", user_defined=tags)
        template = llama_source() / f"models/templates/{TEMPLATES[name]}.jinja"
        return Family(toy_file if name == "gemma" else path, template)

    return load


@pytest.mark.parametrize("name", TEMPLATES)
@with_examples(quick=20, slow=80)
def test_a_call_comes_back_as_it_was_and_its_grammar_allows_it(family_called, name, examples):
    @settings(max_examples=examples)
    @given(st.data(), st.sampled_from(["f", "mcp__a.b-c"]))
    def check(data, tool):
        family = family_called(name)
        schema, arguments = data.draw(calls(KINDS))
        tokens = family.written(tool, arguments)
        (call,) = family.parsed(tokens, tool, schema)
        assert isinstance(call, ToolCall) and call.name == tool
        typed = [
            json.dumps(each, sort_keys=True) for each in (json.loads(call.arguments), arguments)
        ]
        assert typed[0] == typed[1]
        assert first_breach(schema, call.arguments) is None
        assert family.forces(tokens, tool, schema)

    check()


SCHEMA = {
    "properties": {
        "n": {"type": "integer", "maximum": 5},
        "day": STRING | {"format": "date"},
        "mode": {"enum": ["on", "off"]},
    },
    "required": ["n"],
}


@pytest.mark.parametrize(
    ("arguments", "is_allowed"),
    [
        ({"mode": "on", "day": "2024-02-29", "n": 5}, True),
        ({"mode": "on"}, False),
        ({"n": 6}, False),
        ({"n": "a"}, False),
        ({"n": 1, "day": "2023-02-29"}, False),
        ({"n": 1, "mode": "o"}, False),
        ({"n": 1, "other": 1}, False),
    ],
)
def test_tags_may_come_in_any_order_but_only_with_valid_values(
    family_called, arguments, is_allowed
):
    family = family_called("nemotron")
    assert family.forces(family.written("f", arguments), "f", SCHEMA) == is_allowed


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}, {"a": "x"}),
        ({"anyOf": [SCHEMA, POINT]}, {"y": "a"}, {"x": 1}),
        ({"properties": {"own": {"$ref": "#"}}}, {"own": {"own": {}}}, {"own": 1}),
        ({"properties": {f"p{i}": STRING for i in range(70)}}, {"p1": "", "p69": ""}, {"p70": ""}),
    ],
)
def test_tags_follow_a_schema_of_any_shape(family_called, schema, allowed, forbidden):
    family = family_called("nemotron")
    assert family.forces(family.written("f", allowed), "f", schema)
    assert not family.forces(family.written("f", forbidden), "f", schema)


def test_a_model_whose_prompt_demands_tags_is_not_held_to_json(family_called):
    family, text = family_called("nemotron"), '{"name": "f", "arguments": {"n": 1}}'
    tokens = family.model.tokenizer.encode(f"<tool_call>\n{text}\n</tool_call>", add_bos=False)
    assert not family.forces(tokens, "f", SCHEMA)
