import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from harness.server import COMMAND, environment, has_ended, run_command, wait_until
from tests.support.rpc import free_port


def bench(tmp_path, *flags):
    result = run_command("bench", "--requests", 2, "--json", tmp_path / "out.json", *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout, json.loads((tmp_path / "out.json").read_text())["rounds"]


def test_a_model_file_gets_a_table_json_and_a_plot(tmp_path, tiny_file):
    flags = "-m", tiny_file, "-n", 8, "--concurrency", "1,3", "--plot", tmp_path / "p.svg"
    table, rounds = bench(tmp_path, *flags, "--diffusion-steps", 2)
    assert [(r["clients"], r["requests"], r["reply_tokens"], r["steps"]) for r in rounds] == [
        (1, 2, 8, 2),
        (3, 3, 8, 2),
    ]
    assert all(r["peak_memory_mib"] > 0 < r["first_text_s"] <= r["reply_s"] for r in rounds)
    assert len(table.splitlines()) == 4
    assert "<svg" in (tmp_path / "p.svg").read_text()


def test_a_url_gets_the_decoding_options_as_fields(tmp_path, tiny):
    flags = "--url", f"{tiny.url}/v1/", "--concurrency", 1, "--diffusion-steps", 3
    _, (found,) = bench(tmp_path, *flags, "--extra-body", '{"max_tokens": 6}')
    assert (found["steps"], found["reply_tokens"]) == (3, 6)


class Padding(BaseHTTPRequestHandler):
    """Another server, which counts its padding as tokens."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        chunk = {"choices": [{"delta": {"content": "a b"}}], "usage": {"completion_tokens": 256}}
        body = (
            '{"tokens": [1, 2]}' if self.path == "/tokenize" else f"data: {json.dumps(chunk)}\n\n"
        )
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())


def test_another_servers_padding_is_not_counted(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Padding) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{other.server_port}"
        _, (found,) = bench(tmp_path, "--url", url, "--concurrency", 2)
        other.shutdown()
    assert (found["reply_tokens"], found["steps"], found["peak_memory_mib"]) == (2, None, None)


@pytest.mark.parametrize(
    "flags",
    [
        ("--concurrency", "1,x"),
        ("--url", "nowhere"),
        ("--extra-body", "[1]"),
        ("--plot", "p.doc"),
        ("--json", "no/such/folder.json"),
        ("--concurency", "1"),
    ],
)
def test_a_bad_flag_is_named(flags):
    result = run_command("bench", *flags)
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0
    assert flags[0] in line


def test_a_refusal_is_passed_on(tiny):
    result = run_command("bench", "--url", tiny.url, "--extra-body", '{"preset": "quick"}')
    assert result.returncode == 1
    assert "400" in result.stderr
    assert "preset" in result.stderr


def test_a_file_gives_the_prompts(tmp_path, tiny):
    (path := tmp_path / "own.csv").write_text("text\nHi\n" + "Hello " * 20)
    lengths = [
        tiny.chat(t, max_tokens=1).json()["usage"]["prompt_tokens"]
        for t in ("Hi", "Hello " * 19 + "Hello")
    ]
    flags = "--url", tiny.url, "--concurrency", 1, "-n", 2, "--prompt-column", "text"
    _, (found,) = bench(tmp_path, *flags, "--prompts", path)
    assert found["prompt_tokens"] == sum(lengths) / 2


def test_a_port_names_a_running_server_or_is_where_its_own_listens(tiny, tiny_file):
    flags, port = ("--concurrency", 1, "--requests", 1, "-n", 2), free_port()
    before = len(tiny.records("request_begin"))
    assert run_command("bench", "--port", tiny.url.rpartition(":")[2], *flags).returncode == 0
    wait_until(lambda: len(tiny.records("request_begin")) == before + 2)
    own = run_command("bench", "--port", port, "-m", tiny_file, *flags)
    assert own.returncode == 0 and f"ready at http://127.0.0.1:{port}" in own.stderr
    assert "--url and --port" in run_command("bench", "--port", port, "--url", tiny.url).stderr


def test_a_command_that_is_killed_leaves_no_server(tiny_file):
    arguments = [*COMMAND, "bench", "-m", tiny_file, "--requests", "100000"]
    with subprocess.Popen(arguments, env=environment(), stderr=subprocess.PIPE) as command:
        next(line for line in command.stderr if b"is ready at" in line)
        children = psutil.Process(command.pid).children(recursive=True)
        command.kill()
    assert len(children) >= 2  # the server and its engine
    wait_until(lambda: all(map(has_ended, children)))
