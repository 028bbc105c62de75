"""POST /v1/responses"""

import json

import openai
import pytest

from harness.cases import CASES
from harness.server import events_of
from tests.support.preludes import EARLY_STATUS

TIDE = {"type": "function", **CASES["call"]["request"]["tools"][0]["function"]}


@pytest.fixture(params=["whole", "streamed"])
def respond(toy, request):
    def whole(**fields):
        return toy.sdk.responses.create(model="any", **fields)

    def streamed(**fields):
        events = list(toy.sdk.responses.create(model="any", stream=True, **fields))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
        assert (
            "".join(e.delta for e in events if e.type == "response.output_text.delta")
            == response.output_text
        )
        return response

    return whole if request.param == "whole" else streamed


def test_text_and_instructions(respond):
    response = respond(input="Hi", instructions="Be brief.")
    assert (response.output_text, response.status) == ("Yo.", "completed")
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens


def test_a_history_of_items(respond):
    first = respond(input="Hi")
    later = {"role": "user", "content": [{"type": "input_text", "text": "Name a fruit."}]}
    assert (
        respond(input=[{"role": "user", "content": "Hi"}, *first.output, later]).output_text
        == "Plum."
    )


def test_reasoning(respond):
    response = respond(
        input="What is 3 times 4?", reasoning={"effort": "medium", "summary": "auto"}
    )
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert response.output[0].content[0].text == CASES["thinking"]["expect"]["reasoning_content"]
    assert response.usage.output_tokens_details.reasoning_tokens > 10


def test_a_call_and_its_result_as_codex_sends_them(respond, toy):
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "sea", "description": "", "tools": [TIDE]},
    ]
    fields = {"tools": tools, "reasoning": {"effort": "low"}, "store": False}
    thought, call = respond(input="Tide in Brest?", **fields).output
    assert (call.name, call.namespace, json.loads(call.arguments)) == (
        "tide",
        "sea",
        {"port": "Brest"},
    )
    history = [
        {"type": "message", "role": "user", "content": "Tide in Brest?"},
        thought.model_dump(exclude={"id"}),
        call.model_dump(exclude={"id"}),
        {"type": "function_call_output", "call_id": call.call_id, "output": "noon"},
    ]
    assert respond(input=history, **fields).output_text == "At noon."
    toy.wait_for_log("left out tools .*web_search")


def test_a_limit_inside_a_call(respond):
    response = respond(input="Tide in Brest?", tools=[TIDE], max_output_tokens=6)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [(item.type, item.status) for item in response.output] == [("message", "incomplete")]
    assert response.output_text == ""


def test_the_stream_helper(toy):
    with toy.sdk.responses.stream(
        model="any", input="Tide in Cork and Hull?", tools=[TIDE]
    ) as stream:
        assert [item.type for item in stream.get_final_response().output] == ["function_call"] * 2
    with toy.sdk.responses.stream(
        model="any", input="What is 3 times 4?", reasoning={"effort": "low"}
    ) as stream:
        assert stream.get_final_response().output_text == "It is 12."


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"text": {"format": {"type": "xml"}}}, "text.format.type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"input": []}, "input"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
    ],
)
def test_what_is_refused(toy, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        toy.sdk.responses.create(**{"model": "any", "input": "Hi"} | fields)
    assert caught.value.param == param


def test_a_failure_after_the_200_is_raised_by_the_sdk(serve):
    server = serve(
        "-np", 1, "--queue-timeout-ms", 1000, "--sse-ping-interval", 0.05, prelude=EARLY_STATUS
    )
    with (
        server.held_request(),
        server.http.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True}) as raw,
    ):
        with pytest.raises(openai.APIError, match="not admitted"):
            list(server.sdk.responses.create(model="any", input="Hi", stream=True))
        assert [event["type"] for event in events_of(raw)][-2:] == ["response.failed", "error"]
