"""Structured output and forced calls, as clients ask for them."""

import datetime
import json
import re
import uuid
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from harness.cases import CASES, ask, received
from tests.support.schemas import validate

QUESTION = [{"role": "user", "content": "Hi"}]
CALL = CASES["call"]["request"]
PORTS = {"type": "object", "properties": {"port": {"enum": ["Oslo", "Oban"]}}, "required": ["port"]}
QUICK = {"canvas_steps": 3, "seed": 1, "max_tokens": 400}


class Stop(BaseModel):
    kind: Literal["port", "bay"]
    depth: int = Field(ge=3, le=9)
    note: str | None = Field(max_length=4)


class Voyage(BaseModel):
    id: uuid.UUID
    day: datetime.date
    code: str = Field(pattern=r"^[A-Z]{2}\d$")
    stops: list[Stop] = Field(min_length=1, max_length=2)
    ends: tuple[bool, bool]


@pytest.fixture(params=["tiny", "toy"])
def server(request):
    return request.getfixturevalue(request.param)


def schema_format(schema, strict=False):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}


def tool(parameters, strict=False, name="tide"):
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": strict},
    }


def answer(server, stream=False, **fields):
    return received(ask(server.sdk, {"messages": QUESTION} | QUICK | fields, stream=stream)[0])


def test_the_sdk_parses_nested_models_on_both_routes(server):
    quick = {"model": "any", "extra_body": QUICK}
    chat = server.sdk.chat.completions.parse(messages=QUESTION, response_format=Voyage, **quick)
    response = server.sdk.responses.parse(input=QUESTION, text_format=Voyage, **quick)
    assert isinstance(chat.choices[0].message.parsed.stops[0], Stop)
    assert response.output_parsed == chat.choices[0].message.parsed


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"\d{3}/[é世]{2}"}, r"[0-9]{3}/[é世]{2}"),
        ({"guided_regex": "x{40}[ab]"}, "x{40}[ab]"),
        ({"choice": ["yes", "no▁<turn|>"]}, r"yes|no▁<turn\|>"),
        ({"choice": ["<think>a"]}, "<think>a"),
        ({"grammar": 'root ::= "<" [a-c]{2} ">"'}, "<[a-c]{2}>"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
        ({"guided_json": json.dumps(PORTS), "grammar": ""}, '{"port": "(Oslo|Oban)"}'),
    ],
)
def test_each_field_binds_the_answer_streamed_and_whole(server, fields, pattern):
    found = answer(server, **fields)
    assert re.fullmatch(pattern, found["content"]) and found["finish_reason"] == "stop"
    assert answer(server, stream=True, **fields) == found


def test_json_object_and_a_raw_prompt(tiny):
    close = tiny.http.post("/tokenize", json={"content": "}"}).json()["tokens"][0]
    reply = tiny.complete(response_format={"type": "json_object"}, logit_bias={close: 50}).json()
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("{}", "stop")


def test_forced_text_costs_no_step_and_is_certain(server):
    text = "All of this is forced, and it is longer than a block."
    reply = server.chat(choice=[text], top_logprobs=2).json()
    (choice,) = reply["choices"]
    assert (choice["message"]["content"], reply["usage"]["steps"]) == (text, 0)
    assert "".join(e["token"] for e in choice["logprobs"]["content"] if e["logprob"] == 0) == text


def test_each_token_of_a_constrained_answer_has_its_logprob(server):
    (choice,) = server.chat(response_format=schema_format(PORTS), logprobs=True, **QUICK).json()[
        "choices"
    ]
    assert (
        "".join(e["token"] for e in choice["logprobs"]["content"]) == choice["message"]["content"]
    )


@pytest.mark.parametrize("cut", [{"max_tokens": 3}, {"stop": ":"}])
def test_an_answer_that_is_cut_short_does_not_end_with_stop(server, cut):
    assert answer(server, response_format=schema_format(PORTS), **cut)["finish_reason"] == "length"


def test_the_thought_is_free_and_stays_out_of_the_answer(toy, serve, toy_file):
    thinking = CASES["thinking"]["request"] | {"canvas_steps": 48, "regex": r"\d\d"}
    found = answer(toy, **thinking)
    assert found["reasoning_content"] == CASES["thinking"]["expect"]["reasoning_content"]
    hurried = serve("--reasoning-budget", 3, "--reasoning-format", "none", model=toy_file)
    resumed = CASES["result-in-thought"]["request"] | {"tool_choice": "none", "regex": r"\d\d"}
    for each in (found, answer(hurried, **thinking), answer(toy, **resumed)):
        assert re.fullmatch(r"\d\d", each["content"]) and each["finish_reason"] == "stop"


@pytest.mark.parametrize("name", ["call", "two-calls", "thought-and-call"])
def test_a_willing_model_writes_its_own_call_in_no_more_steps(toy, name):
    request = CASES[name]["request"] | {"seed": 1}
    choice, usage = ask(toy.sdk, request | {"tool_choice": "required"}, stream=False)
    assert received(choice) == CASES[name]["expect"]
    assert usage.steps <= ask(toy.sdk, request, stream=False)[1].steps


@pytest.mark.parametrize("stream", [False, True])
def test_a_named_function_is_called_once_by_an_unwilling_model(toy, stream):
    tools = [tool({}, name="other"), tool(PORTS)]
    named = {"type": "function", "function": {"name": "tide"}}
    (call,) = answer(toy, stream, tools=tools, tool_choice=named)["tool_calls"]
    assert call["name"] == "tide"
    validate(call["arguments"], PORTS)


def test_a_response_takes_the_flat_form(toy):
    flat = {"type": "function", "name": "tide"}
    (item,) = toy.sdk.responses.create(
        model="any",
        input="Hi",
        tools=[flat | {"parameters": PORTS}],
        tool_choice=flat,
        extra_body=QUICK,
    ).output
    validate(json.loads(item.arguments), PORTS)


def test_a_strict_tool_binds_its_arguments_and_leaves_text_free(toy):
    # The toy sees the prompt that it knows, and wants to write Brest.
    known = CALL["tools"][0]["function"]["parameters"]
    tools = [tool(known | {"const": {"port": "Oslo"}}, strict=True)]
    found = answer(toy, **CALL | {"tools": tools, "canvas_steps": 48, "parallel_tool_calls": False})
    assert found["tool_calls"] == [{"name": "tide", "arguments": {"port": "Oslo"}}]
    result = CASES["result"]
    assert (
        answer(toy, **result["request"] | {"tools": tools, "canvas_steps": 48}) == result["expect"]
    )


def test_with_tools_a_schema_binds_only_a_text_answer(toy):
    fields = {"response_format": schema_format(PORTS), "canvas_steps": 48}
    assert answer(toy, **CALL | fields) == CASES["call"]["expect"]
    validate(json.loads(answer(toy, **CALL | fields | {"tool_choice": "none"})["content"]), PORTS)


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        (
            "uniqueItems",
            {"type": "array", "maxItems": 1, "items": {"const": 1}, "uniqueItems": True},
        ),
        ("pattern", {"type": "string", "maxLength": 2, "pattern": "^(?!a).*$"}),
        ("format", {"type": "string", "maxLength": 2, "format": "colour"}),
        ("not", {"type": "boolean", "not": {"const": 3}}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_only_if_strict(tiny, keyword, schema):
    found = answer(tiny, response_format=schema_format(schema))
    validate(json.loads(found["content"]), schema)
    refusal = tiny.chat(response_format=schema_format(schema, strict=True))
    assert refusal.status_code == 400
    assert keyword in refusal.json()["error"]["message"].removeprefix("response_format")


def test_what_zod_adds_is_no_obstacle_even_when_strict(tiny):
    record = {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0}
    count = {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}
    pair = {"type": "array", "items": [record, count], "minItems": 2, "maxItems": 2}
    schema = pair | {"$schema": "http://json-schema.org/draft-07/schema#"}
    found = json.loads(answer(tiny, response_format=schema_format(schema, strict=True))["content"])
    assert found[0] == {} and isinstance(found[1], int)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": schema_format({"type": "secret"})}, "response_format"),
        ({"response_format": schema_format({"$ref": "#/secret"})}, "response_format"),
        ({"response_format": schema_format({"$ref": "#"})}, "response_format"),
        ({"response_format": schema_format({"pattern": "(secret"})}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"regex": "(secret"}, "regex"),
        ({"regex": "(" * 100_000 + ")" * 100_000}, "regex"),
        ({"regex": "a" * 600_000}, "regex"),
        ({"regex": "a", "choice": ["a"]}, "choice"),
        ({"grammar": "root ::= secret"}, "grammar"),
        ({"grammar": "start: <[3]>"}, "grammar"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"tools": [tool({})], "tool_choice": {"function": {"name": "secret"}}}, "tool_choice"),
        ({"tools": [tool({}, name="a"), tool({"not": {}}, strict=True)]}, "tools[1]"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_one_is_refused_before_the_queue(toy, fields, param):
    refusal = toy.chat(**fields)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, param)
    record = toy.closing_record(refusal)
    assert record["queue_place"] is None and "secret" not in json.dumps(record)


def test_compiling_has_a_time_limit(serve):
    refusal = serve("--schema-timeout", 0.001).chat(choice=list(map(str, range(20_000))))
    assert refusal.status_code == 400 and "--schema-timeout" in refusal.text


def test_constrained_and_ordinary_requests_share_steps(serve, threads):
    server = serve("-np", 4)
    with server.endless_request():
        with server.engine_paused():  # so that all three are there before a step
            asked = [
                threads.submit(server.chat, regex=regex) for regex in ("[a-z]{30}", "[0-9]{30}")
            ]
            server.wait_for_memory(active_requests=3)
        replies = [reply.result() for reply in asked]
    texts = [reply.json()["choices"][0]["message"]["content"] for reply in replies]
    assert texts[0].isalpha() and texts[1].isdigit()
    assert all(server.closing_record(reply)["batch_size"] > 1 for reply in replies)


@pytest.mark.parametrize("texts", [[str(n) for n in range(2001)], ["a"] * 2001, [""], ["", "a"]])
def test_a_choice_may_have_any_number_of_texts(server, texts):
    response = server.chat(choice=texts, **QUICK).json()["choices"][0]
    assert (response["message"]["content"] or "") in texts
    assert response["finish_reason"] == "stop"


def test_a_grammar_that_meets_its_limit_in_mid_reply_is_a_400(server):
    grammar = "root ::= " + " | ".join(f'"{n}"' for n in range(2001))
    response = server.chat(grammar=grammar, **QUICK)
    assert (response.status_code, "too complex" in response.text) == (400, True)
