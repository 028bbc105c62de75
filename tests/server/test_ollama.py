"""Ollama's API, through its own Python client."""

import json

import ollama
import pytest

from harness.cases import CASES, DATA
from harness.ggufs.vision import seeing_toy
from harness.pictures import in_base64, noise

HI = [{"role": "user", "content": "Hi"}]
TOOLS = CASES["call"]["request"]["tools"]
PROMPT = "<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"


@pytest.fixture
def client(toy):
    with ollama.Client(toy.url) as made:
        yield made


def test_a_chat_is_streamed_by_default_and_the_same_whole(toy, client):
    messages = CASES["canvases"]["request"]["messages"]
    whole = client.chat("any", messages)
    response = toy.http.post("/api/chat", json={"messages": messages})
    *lines, last = map(json.loads, response.text.splitlines())
    assert response.headers["content-type"] == "application/x-ndjson"
    assert "".join(line["message"]["content"] for line in lines) == whole.message.content
    assert whole.message.content == CASES["canvases"]["expect"]["content"]
    assert (whole.model, whole.done_reason, last["done"], lines[0]["done"]) == (
        "any",
        "stop",
        True,
        False,
    )
    usage = toy.chat(messages=messages).json()["usage"]
    assert last["eval_count"] == usage["completion_tokens"]
    assert last["prompt_eval_count"] == usage["prompt_tokens"]


def test_think_turns_thinking_on_and_off(client):
    messages = CASES["thinking"]["request"]["messages"]
    chunks = list(client.chat("m", messages, think=True, stream=True))
    thought = "".join(chunk.message.thinking or "" for chunk in chunks)
    assert thought == CASES["thinking"]["expect"]["reasoning_content"]
    assert client.generate("m", messages[0]["content"], think="high").thinking == thought
    assert client.chat("m", messages, think=False).message.content == "Twelve."


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(client, stream):
    question = {"role": "user", "content": "Tide in Brest?"}
    reply = client.chat("m", [question], tools=TOOLS, stream=stream)
    (asked,) = [each.message for each in (reply if stream else [reply]) if each.message.tool_calls]
    assert asked.tool_calls[0].function.arguments == {"port": "Brest"}
    result = {"role": "tool", "tool_name": "tide", "content": "noon"}
    answer = client.chat("m", [question, asked, result], tools=TOOLS)
    assert answer.message.content == "High tide is at noon."


def test_options_are_honoured(client):
    cut = client.chat("m", HI, options={"num_predict": 1, "num_ctx": 2048, "num_gpu": 0})
    assert (cut.eval_count, cut.done_reason) == (1, "length")
    assert client.chat("m", HI, options={"stop": [" t"]}).message.content == "Hello"
    scored = client.chat("m", HI, logprobs=True, top_logprobs=2)
    assert "".join(entry.token for entry in scored.logprobs) == "Hello there!"


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"temperature": "hot"}}, "temperature"),
        ({"options": {"stop": ["a"] * 1000}}, "stop"),
        ({"options": 1}, "options"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [1, 2]}, "context"),
        ({"format": "xml"}, "format"),
        ({"images": ["aGk="]}, "images"),
        ({"raw": True, "system": "Be brief."}, "system"),
        ({"suffix": "!", "format": "json"}, "format"),
        ({"prompt": "", "keep_alive": 0}, "keep_alive"),
    ],
)
def test_what_cannot_be_honoured_is_named_in_ollamas_shape(toy, fields, name):
    response = toy.http.post("/api/generate", json={"prompt": "Hi"} | fields)
    assert response.status_code == 400
    assert response.json()["error"].startswith(name)


def test_format_binds_the_answer(client):
    schema = {"properties": {"ok": {"const": True}}, "required": ["ok"], "type": "object"}
    schema["additionalProperties"] = False
    assert json.loads(client.chat("m", HI, format=schema).message.content) == {"ok": True}
    assert client.generate("m", "Hi", format="json", options={"num_predict": 1}).response[0] == "{"


def test_generate_applies_the_template_unless_it_is_raw(client):
    assert client.generate("m", "Hi").response == "Hello there!"
    assert client.generate("m", "Hi", system="Be brief.").response == "Yo."
    assert client.generate("m", PROMPT, raw=True).response == "Hello there!"


def test_a_suffix_makes_it_an_infill(starter):
    with ollama.Client(starter.url) as client:
        reply = client.generate("m", "import matplotlib.pyp", " as plt\n\nplt.plot([1, 2])\n")
    assert reply.response == "lot"


def test_a_request_with_no_input_only_loads(client):
    assert client.generate("m").done_reason == client.chat("m").done_reason == "load"


def test_images_count_as_they_do_in_a_chat_completion(serve, tmp_path):
    model, projector = seeing_toy(DATA / "toy-canvas.gguf", tmp_path)
    server = serve("--mmproj", projector, "--image-max-tokens", 70, model=model)
    image = in_base64(noise(96, 96))
    messages = [HI[0] | {"images": [image]}]
    options = {"num_predict": 1, "canvas_steps": 1}
    expected = server.chat(messages=messages, max_tokens=1).json()["usage"]["prompt_tokens"]
    with ollama.Client(server.url) as client:
        assert client.chat("m", messages, options=options).prompt_eval_count == expected > 60
        assert (
            client.generate("m", "Hi", images=[image], options=options).prompt_eval_count
            == expected
        )
        assert "vision" in client.show("m").capabilities


def test_the_model_is_listed_shown_and_running(toy, client):
    (card,) = toy.http.get("/v1/models").json()["data"]
    (listed,) = client.list().models
    (running,) = client.ps().models
    shown = client.show("any")
    assert listed.model == running.model == card["id"]
    assert listed.size == (DATA / "toy-canvas.gguf").stat().st_size
    assert running.context_length == shown.modelinfo["diffusion-gemma.context_length"]
    assert (running.context_length, running.size_vram) == (card["context_length"], 0)
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert toy.http.get("/api/version").json()["version"].count(".") == 2


def test_routes_that_we_lack_say_why(client):
    for call, words in (
        (client.pull, "one model"),
        (client.delete, "one model"),
        (client.embed, "embed"),
    ):
        with pytest.raises(ollama.ResponseError, match=words):
            call("m")
