import json
import os
import pty
import re
import subprocess

import httpx

from harness.server import COMMAND, environment


def test_on_a_terminal_a_request_is_one_line_and_the_file_has_its_records(tiny_file, tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "serve", "-m", tiny_file, "--port", "0", "--audit-log", tmp_path / "a"]
    with (
        subprocess.Popen([*command, "--no-webui"], stderr=theirs, env=environment()) as server,
        os.fdopen(ours) as terminal,
    ):
        os.close(theirs)
        try:
            ready = next(line for line in terminal if "is ready" in line)
            with httpx.Client(base_url=re.search(r"http://\S+", ready)[0]) as http:
                http.get("/health")
                http.post("/v1/completions", json={"prompt": "secret", "max_tokens": 3})
                http.post("/v1/completions", json={"prompt": 3})
                http.get("/no%1b[2Jsuch")
            served, refused, missing = (next(terminal) for _ in range(3))
        finally:
            server.terminate()
    assert re.search(
        r"POST /v1/completions 200 in .* s: tokens 6 in, 3 out, .*finish length$", served
    )
    assert re.search("POST /v1/completions 400 in .* s: prompt: Input should", refused)
    assert "GET /no%1B%5B2Jsuch 404" in missing
    events = [json.loads(line)["event"] for line in (tmp_path / "a").read_text().splitlines()]
    assert events[-2:] == ["generation_complete", "request_error"]
