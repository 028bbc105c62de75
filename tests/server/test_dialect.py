"""A toy dialect that the package knows nothing of. As a program, this is `denoised` with it."""

import json
import sys
from pathlib import Path

from denoised.api.app import DIALECTS
from denoised.api.dialects.dialect import Dialect, Frame, Writer, text_in
from denoised.api.dialects.fields import GenerationBody
from denoised.api.openapi import shape
from denoised.chat.pieces import Text
from denoised.cli.main import main
from denoised.serving.events import Part
from harness.server import Server


class SayBody(GenerationBody):
    words: str

    def to_request(self):
        return self.request_for([self.words])


class SayWriter(Writer):
    def whole(self, events):
        return {"said": text_in([each for each in events if isinstance(each, Part)], Text)}

    def opening(self):
        return iter(())

    def frames(self, event):
        yield Frame(self.whole([event]))

    def keep_alive(self):
        return Frame({"said": ""})

    def failure(self, error):
        yield Frame(sorry(error))


def sorry(error):
    return {"sorry": error.code}


def test_a_dialect_is_a_parser_a_writer_and_an_error_shape(tmp_path, tiny_file):
    command, env = [sys.executable, __file__], {"PYTHONPATH": str(Path(__file__).parents[2])}
    with Server(tmp_path, "-m", tiny_file, "--api-key", "k", command=command, env=env) as server:
        server.http.headers["x-api-key"], body = "k", {"words": "Hi", "max_tokens": 4, "seed": 1}
        expected = server.complete(prompt="Hi", max_tokens=4, seed=1).json()["choices"][0]["text"]
        assert expected and server.http.post("/say", json=body).json() == {"said": expected}
        lines = server.http.post("/say", json=body | {"stream": True}).text.split("\n\n")[:-1]
        assert "".join(json.loads(line[6:])["said"] for line in lines) == expected
        assert server.http.post("/say", json={}).json() == {"sorry": "invalid_request"}
        assert server.http.post("/say", headers={"x-api-key": "x"}).json().keys() == {"sorry"}
        assert "error" in server.http.post("/v1/completions", json={}).json()
    closing = [each["event"] for each in server.records() if each.get("endpoint") == "/say"]
    assert (closing.count("generation_complete"), closing.count("request_error")) == (2, 2)


if __name__ == "__main__":
    DIALECTS["/say"] = (
        "Says",
        Dialect(
            body=SayBody,
            writer=lambda *_: SayWriter(),
            reply=shape(said="string"),
            error_body=sorry,
        ),
    )
    sys.exit(main())
