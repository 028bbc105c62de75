"""A finished answer is valid under its whole schema, or else it is an error."""

import json
import re

import psutil
import pytest

from harness.server import events_of, wait_until
from tests.server.test_structured_output import schema_format, tool

ONES = {"type": "array", "items": {"const": 1}, "minItems": 3, "maxItems": 3}
BROKEN = {
    "uniqueItems": ONES | {"uniqueItems": True},
    "contains": ONES | {"contains": {"const": 2}},
    "pattern": {"const": "abc", "pattern": "^(?!a)"},
    "not": {"const": 1, "not": {"type": "integer"}},
    "format": {"const": "a", "format": "json-pointer"},
    "dependentRequired": {
        "type": "object",
        "properties": {"a": {"const": 1}},
        "required": ["a"],
        "dependentRequired": {"a": ["b"]},
    },
}


@pytest.mark.parametrize("keyword", BROKEN)
def test_an_answer_that_breaks_its_schema_is_an_error_that_names_the_keyword(tiny, keyword):
    response = tiny.chat(response_format=schema_format(BROKEN[keyword]))
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "invalid_answer")
    assert error["param"] == "response_format" and re.search(f"[`/]{keyword}", error["message"])
    assert "x-denoised" not in error["message"]
    assert tiny.closing_record(response)["cause"] == "invalid_answer"


def test_a_stream_ends_with_that_error_and_has_no_finish_reason(tiny):
    body = {"prompt": "x", "json_schema": BROKEN["uniqueItems"], "stream": True, "echo": True}
    with tiny.http.stream("POST", "/v1/completions", json=body) as response:
        *chunks, last = events_of(response)
    assert "`uniqueItems`" in last["error"]["message"]
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


@pytest.mark.parametrize("name", ["tiny", "toy"])
def test_a_call_that_breaks_its_schema_is_never_sent(request, name):
    parameters = {"properties": {"a": BROKEN["uniqueItems"]}, "required": ["a"]}
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool(parameters)]}
    body |= {"tool_choice": "required", "stream": True, "canvas_steps": 2}
    text = request.getfixturevalue(name).http.post("/v1/chat/completions", json=body).text
    assert "tools[0]: what the model wrote breaks" in text and "tool_calls" not in text


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"const": 0.07, "not": {"not": {"multipleOf": 0.01}}}, 0.07),
        ({"const": "a-b.c", "pattern": r"^[\w-.]+$"}, "a-b.c"),
        ({"const": {"a": 1}, "required": ["a", "a"]}, {"a": 1}),
        ({"const": 1, "description": None, "examples": "one"}, 1),
        ({"type": "array", "items": [{"const": 1}], "minItems": 1, "maxItems": 1}, [1]),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "const": 1}, 1),
    ],
)
def test_a_valid_answer_passes_under_a_schema_as_users_write_them(tiny, schema, value):
    (choice,) = tiny.complete("x", json_schema=schema, echo=True).json()["choices"]
    assert (json.loads(choice["text"][1:]), choice["finish_reason"]) == (value, "stop")


def test_an_answer_that_was_cut_short_is_not_judged(tiny):
    (choice,) = tiny.complete(json_schema=BROKEN["uniqueItems"], max_tokens=2).json()["choices"]
    assert choice["finish_reason"] == "length"


def test_a_reference_never_reads_a_file(tiny, tmp_path):
    (path := tmp_path / "other.json").write_text('{"const": 2}')
    response = tiny.complete(json_schema={"const": 1, "not": {"$ref": path.as_uri()}})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "json_schema")


def test_validating_has_a_time_limit_and_a_lost_validator_is_replaced(serve):
    server = serve("--schema-timeout", 1)
    slow = {"const": "a" * 64, "pattern": "^(?=(a+)+b)"}
    assert "validating the answer took over 1 s" in server.complete(json_schema=slow).text
    assert server.complete(json_schema={"const": 1}).is_success
    children = psutil.Process(server.process.pid).children()
    (validator,) = (each for each in children if each.cmdline()[-1].endswith("validating"))
    validator.kill()
    wait_until(lambda: validator.status() == psutil.STATUS_ZOMBIE)
    assert server.complete(json_schema={"const": 1}).is_success
