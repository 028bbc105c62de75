"""Generated JSON Schemas, with the keywords that Pydantic and Zod emit."""

from hypothesis import strategies as st
from jsonschema import Draft202012Validator

NAMES = st.sampled_from(["a", "ab", "B", "two words", "é", 'q"', "a:b", "pattern", "</tool_call>"])
LITERALS = (
    NAMES | st.integers(-99, 99) | st.sampled_from([None, True, 1.5, "", "x\ny", [1], {"a": 2}])
)
TREE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "null"}]}},
    "required": ["next"],
}


def _bounded(kind, low, high, least):
    return st.builds(
        lambda start, span: {"type": kind, low: start, high: start + span},
        st.integers(least, 3),
        st.integers(2 * low.startswith("exclusive"), 9),
    )


def _object(properties, needed, extra):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties)[:needed],
    } | extra


def _objects(inner):
    extras = [{}, {"additionalProperties": False}, {"additionalProperties": {"type": "boolean"}}]
    return st.builds(
        _object,
        st.dictionaries(NAMES, inner, max_size=3),
        st.integers(0, 3),
        st.sampled_from(extras),
    )


def _containers(inner):
    return st.one_of(
        _objects(inner),
        st.builds(
            lambda a, b: b | {"items": a}, inner, _bounded("array", "minItems", "maxItems", 0)
        ),
        st.lists(inner, min_size=1, max_size=3).map(
            lambda each: {
                "type": "array",
                "prefixItems": each,
                "items": False,
                "minItems": len(each),
            }
        ),
        inner.map(lambda each: {"anyOf": [each, {"type": "null"}]}),
        inner.map(lambda each: {"type": "object", "additionalProperties": each}),
    )


_LEAVES = st.one_of(
    st.sampled_from(["string", "integer", "boolean", "null", ["string", "null"]]).map(
        lambda t: {"type": t}
    ),
    st.sampled_from(["date", "date-time", "uuid"]).map(lambda f: {"type": "string", "format": f}),
    st.sampled_from([r"^[A-C]{2}-\d$", "^(x|yz)$"]).map(lambda p: {"type": "string", "pattern": p}),
    st.sampled_from(
        [{"$ref": "#/$defs/Tree"}, {"type": "integer", "multipleOf": 7, "maximum": 99}]
    ),
    st.lists(LITERALS, min_size=1, max_size=3).map(lambda values: {"enum": values}),
    LITERALS.map(lambda value: {"const": value}),
    _bounded("string", "minLength", "maxLength", 0),
    _bounded("integer", "minimum", "maximum", -20),
    _bounded("number", "exclusiveMinimum", "exclusiveMaximum", -20),
)
_ANY = st.recursive(_LEAVES, _containers, max_leaves=5)
SCHEMAS = _ANY.map(lambda schema: schema | {"$defs": {"Tree": TREE}})
PARAMETERS = _objects(_ANY).map(lambda schema: schema | {"$defs": {"Tree": TREE}})


def validate(value, schema):
    checker = Draft202012Validator.FORMAT_CHECKER
    Draft202012Validator(schema, format_checker=checker).validate(value)
