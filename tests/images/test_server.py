"""Images over HTTP, in each dialect. The toy model was not trained on any, so logprobs tell."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from PIL import Image

from harness.ggufs.vision import seeing_toy, write_random_projector
from harness.pictures import data_url, image_part, in_base64, noise, shape_on_white
from harness.server import Server, refusal, run_command

FLAGS = "--image-max-tokens", 70, "--canvas-steps", 2, "-n", 8
RED = shape_on_white("circle", "red", (96, 96))
BLUE = shape_on_white("circle", "blue", (96, 96))
TOKENS = 64 + 2  # of a square image, with its markers
QUESTION = {"type": "text", "text": "What is this?"}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def files(toy_file, tmp_path_factory):
    return seeing_toy(toy_file, tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    flags = "-m", files[0], "--mmproj", files[1], *FLAGS, "--max-images", 3, "--max-image-mb", 2
    with Server(tmp_path_factory.mktemp("server"), *flags, "--audit-full", "-v") as server:
        yield server
        server.assert_all_released()


def ask(server, *parts, **fields):
    answers_at_once = {"min_tokens": 1, "logit_bias": dict.fromkeys(range(9, 16), False)}
    reply = server.chat(list(parts), seed=1, top_logprobs=3, **answers_at_once, **fields)
    return reply.raise_for_status().json()


def logprobs(reply):
    return [top["logprob"] for top in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def test_images_count_as_tokens_and_change_the_reply(server):
    plain = ask(server, QUESTION)
    red = ask(server, image_part(RED), QUESTION)
    both = ask(server, image_part(RED), image_part(BLUE), QUESTION)
    counts = [reply["usage"]["prompt_tokens"] for reply in (plain, red, both)]
    assert counts == [counts[0], counts[0] + TOKENS, counts[0] + 2 * TOKENS]
    assert logprobs(red) != logprobs(plain)
    assert server.http.get("/props").json()["modalities"]["vision"] is True
    assert server.http.get("/v1/models").json()["data"][0]["input_modalities"] == ["text", "image"]


def test_the_cache_knows_an_image_by_its_pixels(server):
    more = {"type": "text", "text": "Look at it closely, and then say what it is. " * 2}
    first = ask(server, image_part(RED), more, cache_salt="own")
    as_gif = {"type": "image_url", "image_url": data_url(RED, "GIF")}
    again = ask(server, as_gif, more, cache_salt="own")
    other = ask(server, image_part(BLUE), more, cache_salt="own")
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (again, other)]
    assert cached[0] > TOKENS and cached[1] == 0
    assert logprobs(again) == pytest.approx(logprobs(first), abs=1e-3) != logprobs(other)


def test_requests_at_once_each_get_their_own_image(server):
    def one(seed):
        return logprobs(ask(server, image_part(noise(9, 9, seed)), QUESTION, cache_prompt=False))

    with ThreadPoolExecutor(4) as clients:
        together = list(clients.map(one, range(4)))
    for seed, found in enumerate(together):
        assert found == pytest.approx(one(seed), abs=1e-3)


def test_every_dialect_gives_the_same_prompt(server):
    expected = ask(server, image_part(RED), QUESTION)["usage"]["prompt_tokens"]
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(RED)}
    asked = {
        "model": "m",
        "messages": [{"role": "user", "content": [{"type": "image", "source": source}, QUESTION]}],
    }
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        counts = [
            client.messages.create(max_tokens=4, **asked).usage,
            client.messages.count_tokens(**asked),
        ]
    counts[0].input_tokens += counts[0].cache_read_input_tokens
    parts = [{"type": "input_image", "image_url": data_url(RED)}, QUESTION | {"type": "input_text"}]
    asked = {"model": "m", "input": [{"role": "user", "content": parts}]}
    counts.append(server.sdk.responses.create(**asked).usage)
    counts.append(server.sdk.responses.input_tokens.count(**asked))
    assert [usage.input_tokens for usage in counts] == [expected] * 4

    messages = [{"role": "user", "content": QUESTION["text"], "images": [in_base64(RED, "JPEG")]}]
    chat = server.http.post("/v1/chat/completions", json={"messages": messages}).json()
    text = server.http.post("/apply-template", json={"messages": messages}).json()["prompt"]
    assert "user\n<|image|>What is this?<turn|>" in text
    marked = text.replace("<|image|>", server.http.get("/props").json()["media_marker"])
    completion = server.complete({"prompt_string": marked, "multimodal_data": [in_base64(RED)]})
    assert chat["usage"]["prompt_tokens"] == completion.json()["usage"]["prompt_tokens"] == expected


def test_the_images_of_a_tools_result_follow_it_in_each_dialect(server):
    asked = {"role": "user", "content": "Look."}
    result = [image_part(RED), {"type": "text", "text": "a.png"}]
    messages = [
        asked,
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]
    text = server.http.post("/apply-template", json={"messages": messages}).json()["prompt"]
    assert text.endswith('{value:<|"|>a.png<|"|>}<tool_response|><|image|>')
    usage = server.http.post("/v1/chat/completions", json={"messages": messages}).json()["usage"]

    result[0] = {"type": "image", "source": {"type": "base64", "data": in_base64(RED)}}
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": "1", "content": result}
    turns = [asked, {"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
    counted = server.http.post("/v1/messages/count_tokens", json={"messages": turns})
    assert counted.json()["input_tokens"] == usage["prompt_tokens"]

    result[0] = {"type": "input_image", "image_url": data_url(RED)}
    call = {"type": "function_call", "call_id": "1", **CALL["function"]}
    items = [asked, call, {"type": "function_call_output", "call_id": "1", "output": result}]
    counted = server.http.post("/v1/responses/input_tokens", json={"input": items})
    assert counted.json()["input_tokens"] == usage["prompt_tokens"]


def test_an_image_works_with_a_stream_a_schema_a_call_and_several_choices(server):
    asked = {"model": "m", "messages": [{"role": "user", "content": [image_part(BLUE), QUESTION]}]}
    create = server.sdk.chat.completions.create
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": ["a", "b"]}}}
    chunks = create(**asked, response_format=schema, stream=True)
    assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) in "ab"
    tool = {"name": "look", "parameters": {"type": "object", "additionalProperties": False}}
    tools = [{"type": "function", "function": tool}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 64, "n": 2}
    choices = create(**asked, tools=tools, **options).choices
    assert [choice.message.tool_calls[0].function.name for choice in choices] == ["look"] * 2


def test_a_decision_sees_its_images(server):
    def decide(*images):
        questions = {name: {"type": "noul", "instructions": f"Is it {name}?"} for name in "ab"}
        body = {"state": "A photo.", "questions": questions, "images": list(map(data_url, images))}
        return server.http.post("/v1/systemone", json=body).raise_for_status().json()

    plain, red, blue = decide(), decide(RED), decide(BLUE)
    assert red["usage"]["input_tokens"] == plain["usage"]["input_tokens"] + TOKENS
    assert all(red["answers"][name] != blue["answers"][name] for name in "ab")


def test_a_users_text_is_never_an_image(server):
    marks = (
        r'{"messages": [{"role": "user", "content": "\udffe0\udfff<|image|>", "images": ["%s"]}]}'
    )
    reply = server.http.post("/v1/chat/completions", content=marks % in_base64(RED))
    assert TOKENS < reply.json()["usage"]["prompt_tokens"] < 2 * TOKENS


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:{port}/a.png", "file://{path}", "{path}", "a.png", "C:\\a", None]
)
def test_nothing_is_fetched_or_opened(server, tmp_path, url):
    RED.save(tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = url and url.format(port=listener.getsockname()[1], path=tmp_path / "a.png")
        reply = server.chat([QUESTION, {"type": "image_url", "image_url": {"url": url}}])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "messages[0].content[1]")
    assert "send the image's data" in error["message"]


@pytest.mark.parametrize(
    ("parts", "index", "words"),
    [
        (lambda: [image_part(RED)] * 4, 3, "--max-images"),
        (lambda: [image_part(noise(900, 900))], 0, "--max-image-mb"),
        (lambda: [image_part(Image.new("1", (8000, 7000)))], 0, "--max-image-pixels"),
        (lambda: [image_part(RED), {"type": "image", "data": "AAAA"}], 1, "damaged"),
    ],
)
def test_a_limit_or_damage_is_a_400_that_names_the_image(server, parts, index, words):
    error = server.chat(parts()).json()["error"]
    assert error["param"] == f"messages[0].content[{index}]" and words in error["message"]


@pytest.mark.slow
def test_a_photo_of_48_megapixels(server):
    photo = data_url(shape_on_white("circle", "red", (8000, 6000)), "JPEG")
    assert ask(server, {"type": "image_url", "image_url": {"url": photo}})["choices"]


def test_low_detail_takes_the_smallest_budget(serve, files):
    server = serve("--mmproj", files[1], "--canvas-steps", 1, "-n", 1, "-ub", 64, model=files[0])
    high, low = (ask(server, image_part(RED, detail=detail)) for detail in ("high", "low"))
    assert high["usage"]["prompt_tokens"] - low["usage"]["prompt_tokens"] == 256 - 64
    server.engine.kill()
    server.wait_for_log("running again")
    assert logprobs(ask(server, image_part(RED))) == pytest.approx(logprobs(high), abs=1e-3)


def test_neither_an_image_nor_its_prompt_reaches_a_log(server):
    reply = server.chat([image_part(RED), {"type": "text", "text": "Xylophone"}])
    server.closing_record(reply)
    logged = server.log + server.audit_path.read_text()
    assert "Xylophone" not in logged and in_base64(RED)[40:80] not in logged


def test_the_plan_has_what_the_server_reserves(server, files):
    flags = "-m", files[0], "--mmproj", files[1], *FLAGS, "--max-images", 3
    (planned,) = json.loads(run_command("plan", "--json", *flags).stdout)["devices"]
    (reserved,) = server.memory()["devices"]
    assert planned["projector_bytes"] == reserved["projector_bytes"] > files[1].stat().st_size * 0.9
    assert planned["image_buffer_bytes"] == reserved["image_buffer_bytes"] > 52_000_000 * 4
    assert "Projector" in run_command("plan", *flags).stdout


def test_a_projector_that_does_not_suit_is_refused_by_name(files, toy_file, tiny_file, tmp_path):
    model, projector = files
    narrow = write_random_projector(tmp_path / "narrow.gguf", 16)
    for arguments, words in (
        ((model, narrow), "is for a model of width 16"),
        ((model, model), "is not a projector"),
        ((model, tmp_path / "absent"), "--mmproj: there is no file"),
        ((toy_file, projector), "needs the token <|image|>"),
        ((tiny_file, projector), "a masked model cannot read images"),
    ):
        assert words in refusal("-m", arguments[0], "--mmproj", arguments[1])
