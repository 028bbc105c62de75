"""A toy dialect that the package knows nothing of. As a program, this file serves it."""

import json
import os
import sys
from pathlib import Path

import pytest

from denoised.api.dialects.dialect import Dialect, GeneratingRoute, PlainRoute
from denoised.api.dialects.fields import GenerationBody
from denoised.api.dialects.writer import Writer, text_in
from denoised.api.errors import ErrorShape
from denoised.api.framing import Frame, Framing
from denoised.api.known_fields import FIELDS, refused
from denoised.api.schemas import object_schema
from denoised.chat.pieces import Text
from denoised.cli import main, serve
from denoised.errors import NotFound
from harness.server import CLOSING, Server


class SayBody(GenerationBody):
    verdicts = FIELDS | refused("this server cannot sing", "tune")

    words: str

    def to_request(self):
        return self.request_for([self.words])


class SayWriter(Writer):
    def whole(self, events):
        return {"said": text_in(events, Text)}

    def frames(self, event):
        if text := text_in([event], Text):
            yield Frame({"said": text})

    def keep_alive(self):
        return Frame({"said": ""})

    def failure(self, error):
        yield Frame(sorry(error))


def sorry(error):
    return {"sorry": error.code}


def voice(service, name):
    if name != service.state.model.name:
        raise NotFound("there is no such voice")
    return {"voice": name}


TOY = Dialect(
    routes=[
        GeneratingRoute(
            paths=["/toy/say"],
            summary="Says what comes next",
            reply=object_schema(said="string"),
            body=SayBody,
            writer=lambda body, request, model: SayWriter(),
        ),
        PlainRoute(
            paths=["/toy/voices/{name}"],
            summary="A voice",
            reply=object_schema(voice="string"),
            answer=voice,
        ),
    ],
    framing=Framing(media_type="application/x-ndjson", end="\n"),
    errors=ErrorShape(body=sorry, schema=object_schema(sorry="string")),
    prefix="/toy/",
)

if __name__ == "__main__":
    settings = main.parse(sys.argv[1:], os.environ).settings()
    sys.exit(serve.serve(settings, more_dialects=[TOY]))


HI = {"words": "Hi", "max_tokens": 4, "seed": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_file):
    flags = ["-m", tiny_file, "--api-key", "k", "-np", 1, "--sse-ping-interval", 0.1]
    command = [sys.executable, __file__]
    env = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    with Server(tmp_path_factory.mktemp("toy"), *flags, command=command, env=env) as server:
        server.http.headers["x-api-key"] = "k"
        yield server


def closing_events(server, response):
    last = server.closing_record(response)
    assert last["endpoint"] == "/toy/say"
    own = [r for r in server.records() if r.get("x_request_id") == last["x_request_id"]]
    return [record["event"] for record in own if record["event"] in CLOSING]


def test_whole_replies_and_a_get_route(server):
    expected = server.complete(prompt="Hi", max_tokens=4, seed=1).json()["choices"][0]["text"]
    response = server.http.post("/toy/say", json=HI)
    assert expected and response.json() == {"said": expected}
    assert closing_events(server, response) == ["generation_complete"]
    assert server.http.get("/toy/voices/tiny").json() == {"voice": "tiny"}


def test_a_queued_stream_is_kept_alive_in_its_own_framing(server):
    expected = server.http.post("/toy/say", json=HI).json()["said"]
    with server.endless_request() as ahead:
        server.wait_for_memory(active_requests=1)
        with server.http.stream("POST", "/toy/say", json=HI | {"stream": True}) as response:
            assert response.headers["content-type"] == "application/x-ndjson"
            lines = map(json.loads, response.iter_lines())
            assert next(lines) == {"said": ""}
            server.wait_for_memory(queued_requests=1)
            ahead.close()
            assert "".join(line["said"] for line in lines) == expected
    assert closing_events(server, response) == ["generation_complete"]


@pytest.mark.parametrize(
    ("method", "path", "options", "status", "code"),
    [
        ("POST", "/toy/say", {"json": {}}, 400, "invalid_request"),
        ("POST", "/toy/say", {"json": HI | {"tune": "C"}}, 400, "invalid_request"),
        ("POST", "/toy/say", {"headers": {"x-api-key": "x"}}, 401, "invalid_api_key"),
        ("GET", "/toy/say", {}, 405, "invalid_request"),
        ("GET", "/toy/voices/tiny", {"headers": {"x-api-key": "x"}}, 401, "invalid_api_key"),
        ("GET", "/toy/voices/bass", {}, 404, "model_not_found"),
        ("GET", "/toy/sing", {}, 404, "invalid_request"),
    ],
)
def test_errors_have_its_shape(server, method, path, options, status, code):
    response = server.http.request(method, path, **options)
    assert (response.status_code, response.json()) == (status, {"sorry": code})
    if method == "POST":
        assert closing_events(server, response) == ["request_error"]


def test_other_dialects_keep_their_shape_and_their_fields(server):
    assert "error" in server.http.post("/v1/completions", json={}).json()
    assert server.complete(max_tokens=1, tune="C").is_success


def test_the_openapi_document_has_its_routes(server):
    document = server.http.get("/openapi.json").json()
    replies = document["paths"]["/toy/say"]["post"]["responses"]
    assert replies["200"]["content"].keys() == {"application/json", "application/x-ndjson"}
    assert replies["4XX"]["content"]["application/json"]["schema"]["required"] == ["sorry"]
    assert "words" in document["components"]["schemas"]["SayBody"]["properties"]
    assert document["paths"]["/toy/voices/{name}"]["get"]["parameters"][0]["name"] == "name"
