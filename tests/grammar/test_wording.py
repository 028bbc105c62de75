import pytest

from denoised.grammar.checks import fault_of_part


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "may overlap; use `anyOf`"),
        ({"type": "text"}, "text is no type"),
        ({"not": {"type": "string"}}, 'cannot enforce "not"'),
        ({"type": "string", "format": "zip"}, "does not know the format zip"),
        ({"type": "string", "pattern": "("}, "a pattern cannot be used: unclosed group"),
        ({"$ref": "#/x"}, "names #/x, which the schema lacks"),
        ({"$ref": "urn:other"}, "this server fetches nothing"),
        ({"enum": []}, "`enum` or a list of choices is empty"),
        ({"type": "object", "properties": {"a": False}, "required": ["a"]}, "right for 'a'"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "no value can be right, as minimum"),
        ({"patternProperties": {"a": {}, "ab": {"type": "string"}}}, "both /a/ and /ab/"),
        ({"type": "number", "multipleOf": 0}, "must be above 0"),
    ],
)
def test_a_schemas_fault_is_told_in_the_users_terms(schema, words):
    assert words in fault_of_part({"json_schema": schema})
