"""What the grammar of a forced call lets a model write."""

import pytest

from denoised.errors import InvalidRequest
from denoised.grammar.composing import compose
from denoised.grammar.constraints import Constraint, Constraints
from denoised.models.description import describe
from denoised.serving.model import Model
from denoised.settings import Settings

Q = '<|"|>'


@pytest.fixture(scope="module")
def allows(toy_file):
    model = Model(describe(toy_file), Settings())
    matchers, words = model.text_tools().matchers, model.tokenizer

    def check(schema, arguments, strict=False):
        forced = Constraints(
            answer=None,
            tools={"f": Constraint(kind="json", value=schema, param="tools[0]", strict=strict)},
            must_call=True,
        )
        matcher = matchers.matcher(compose(forced, model.syntax, words.markers.tokens).starting())
        text = f"<|tool_call>call:f{arguments}<tool_call|>"
        return all(map(matcher.accept, words.encode(text, add_bos=False)))

    return check


@pytest.mark.parametrize(
    "key", ["Content-Type", "$gt", "-i", "名前", "0", f"{Q}a: b{Q}", f"{Q}{Q}"]
)
def test_any_key_can_be_written(allows, key):
    assert allows({"type": "object"}, f"{{{key}:1,{key}:{{{key}:2}}}}")
    listed = {"properties": {key.replace(Q, ""): {"type": "number"}}}
    assert allows(listed, f"{{{key}:1}}") and not allows(listed, "{other:1}")


@pytest.mark.parametrize("pattern", [r"^(?!_)\p{N}+$", r"(?<n>a)\k<n>", r"(?<=\u{1F600}+)[^]"])
def test_a_pattern_that_only_javascript_has_is_skipped_unless_strict(allows, pattern):
    schema = {"properties": {"a": {"type": "string", "pattern": pattern}}}
    assert allows(schema, f"{{a:{Q}x{Q}}}")
    with pytest.raises(InvalidRequest, match="pattern"):
        allows(schema, "", strict=True)


@pytest.mark.parametrize("reference", ["#/$defs/list/anyOf/1", "#/$defs/a%20b"])
def test_a_reference_through_a_list_or_with_escapes_is_enforced(allows, reference):
    shared = {
        "list": {"anyOf": [{"type": "null"}, {"type": "boolean"}]},
        "a b": {"type": "boolean"},
    }
    schema = {"$defs": shared, "properties": {"a": {"$ref": reference}}}
    assert allows(schema, '{"a": true}') and not allows(schema, '{"a": 1}')
