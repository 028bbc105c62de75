import json

import pytest

from denoised.api.markdown import nodes_of


def tags(nodes):
    elements = [node for node in nodes if isinstance(node, dict)]
    return {node["tag"] for node in elements}.union(*(tags(node["children"]) for node in elements))


def test_a_list_keeps_its_first_number_and_code_its_text():
    (ordered, code) = nodes_of("3. **a**\n\n```py\nif a <b:\n    pass\n```")
    assert (ordered["start"], tags([ordered])) == (3, {"ol", "li", "strong"})
    assert code == {"tag": "pre", "children": ["if a <b:\n    pass"]}


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> <img src=x>",
        "[a](javascript:alert(1)) [b](JAVASCRIPT:x) [c](&#106;avascript:x) <javascript:x>",
        "[a](data:image/png;base64,AA) [b](/memory) [c](//host.invalid) [d]\n\n[d]: file:///x",
    ],
)
def test_html_and_unsafe_links_stay_text(text):
    assert tags(nodes_of(text)) == {"p"}


@pytest.mark.parametrize(
    "text", ["*" * 4000 + "a" + "*" * 4000, "> " * 4000, "*a _b " * 200 + "_ c*" * 200]
)
def test_deep_nesting_can_be_written_as_json(text):
    assert len(json.dumps(nodes_of(text))) < 10 * len(text)
