"""The audit log, and all that can happen to it."""

import json
import re
import signal
import subprocess
from unittest import mock

import httpx
import pytest

from denoised.admission.monitor import Monitor
from denoised.errors import NotReady
from denoised.predecessor import summary
from denoised.settings import Settings
from denoised.telemetry.logs import stderr
from denoised.telemetry.recorder import Recorder
from denoised.telemetry.trace import Caller
from harness.server import COMMAND, Server, environment, refusal, wait_until


def test_a_record_explains_who_asked_and_where_the_time_went(toy):
    headers = {"x-request-id": "job-7", "user-agent": "u" * 5000, "x-stainless-retry-count": "2"}
    response = toy.http.post(
        "/v1/chat/completions",
        json={"messages": [{"role": "user", "content": "Hi"}]},
        headers=headers,
    )
    record = toy.closing_record(response)
    assert (record["x_request_id"], record["user_agent"], record["retry_count"]) == (
        "job-7",
        "u" * 200,
        2,
    )
    assert (record["format_version"], record["steps"], record["finish_reason"]) == (1, 2, "stop")
    timing = record["timing_s"]
    assert min(timing["encoding"], timing["denoising"]) > 0
    assert timing["encoding"] + timing["denoising"] < timing["first_text"] <= timing["total"]


@pytest.mark.parametrize("given", ["two words", "x" * 500, '"},{"'])
def test_an_odd_request_id_is_replaced(tiny, given):
    assert (
        len(tiny.http.get("/health", headers={"x-request-id": given}).headers["x-request-id"]) == 32
    )


@pytest.mark.parametrize(
    "body",
    [
        b'{"messages": [{"role": "user", "content": "hush',
        b"hush \xff",
        b'"hush"',
        b'{"messages": "hush"}',
        b'{"messages": [{"role": "hush", "content": "x"}]}',
        b'{"messages": [{"role": "user", "content": {"hush": 1}}]}',
        b'{"messages": [{"role": "user", "content": [{"type": "hush"}]}]}',
        b'{"messages": [{"role": "user", "content": "x"}], "seed": "hush"}',
        b'{"messages": [{"role": "user", "content": "x"}], "logit_bias": {"hush": 1}}',
        b'{"messages": [{"role": "user", "content": "x"}], "chat_template_kwargs": {"hush": []}}',
        b'{"messages": [{"role": "tool", "tool_calls": [{"function": {"arguments": "hush"}}]}]}',
    ],
)
def test_a_broken_body_closes_once_and_leaves_none_of_its_text(tiny, body):
    response = tiny.http.post(
        "/v1/chat/completions", content=body, headers={"authorization": "Bearer hush"}
    )
    assert response.status_code == 400
    number = tiny.closing_record(response)["request_id"]
    assert [r["request_id"] for r in tiny.records("request_error")].count(number) == 1
    assert "hush" not in tiny.audit_path.read_text() + tiny.log


def test_a_torn_line_does_not_spoil_the_next(tmp_path, tiny_file):
    (tmp_path / "audit.jsonl").write_text('{"event":"old"}\n{"event":"requ')
    with Server(tmp_path, "-m", tiny_file) as server:
        lines = wait_until(lambda: server.audit_path.read_text().split("\n")[2:-1])
        assert server.audit_path.read_text().startswith('{"event":"old"}\n{"event":"requ\n')
    assert json.loads(lines[0])["event"] == "server_start"


def test_it_survives_each_way_of_rotating(serve):
    server = serve()

    def ids_after_a_request():
        server.closing_record(server.complete(max_tokens=1))
        return {record["request_id"] for record in server.records()}

    wait_until(server.records)
    server.audit_path.write_text("")  # copytruncate
    assert ids_after_a_request() == {1}
    for number, hang_up in ((2, True), (3, False)):
        server.audit_path.rename(server.audit_path.with_suffix(f".{number}"))
        server.audit_path.touch()
        if hang_up:
            server.process.send_signal(signal.SIGHUP)
        assert ids_after_a_request() == {number}


def test_a_full_disk_loses_records_and_counts_them_and_serving_goes_on(serve):
    server = serve("--audit-log", "/dev/full")
    assert server.complete(max_tokens=1).status_code == 200
    server.wait_for_memory(audit_records_lost=4)
    server.wait_for_log("cannot write --audit-log /dev/full: No space left on device")
    assert server.log.count("cannot write") == 1


def test_a_stderr_that_nobody_reads_does_not_stop_serving(tiny_file):
    alias = "m" * 30_000  # long records fill the backlog sooner
    command = [*COMMAND, "serve", "-m", tiny_file, "--port", "0", "--audit-full", "--alias", alias]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment()) as process:
        try:
            ready = next(line for line in process.stderr if "is ready at" in line)
            url = re.search(r"is ready at (\S+)", ready)[1]
            with httpx.Client(base_url=url) as http:
                for _ in range(2000):
                    assert http.post(
                        "/completion", json={"prompt": "x", "max_tokens": 1}
                    ).is_success
                    if lost := http.get("/memory").json()["audit_records_lost"]:
                        break
            assert lost
        finally:
            process.kill()


def test_a_path_that_cannot_be_written_fails_at_start_up(tmp_path, tiny_file):
    assert "cannot write --audit-log" in refusal(
        "-m", tiny_file, "--audit-log", tmp_path / "no" / "a"
    )


@pytest.mark.parametrize(("audit", "readings"), [(True, 1), (False, 0)])
def test_no_record_is_built_unless_it_is_wanted(audit, readings):
    monitor = Monitor()
    recorder = Recorder(Settings(audit=audit), monitor, summary)
    with mock.patch.object(monitor, "host", wraps=monitor.host) as host:
        recorder.closed(
            recorder.arrived("/v1/completions", Caller(x_request_id="a")), NotReady("loading")
        )
    monitor.stop()
    stderr().flush()
    assert host.call_count == readings
    assert b'rejections_total{cause="model_loading"} 1' in recorder.metrics.render([])


def test_a_log_that_can_be_written_again_says_how_much_was_lost(serve, tmp_path):
    path = tmp_path / "audit.jsonl"
    path.symlink_to("/dev/full")
    server = serve("--audit-log", path)
    server.wait_for_memory(audit_records_lost=1)
    path.unlink()
    server.audit_path = path
    assert server.complete(max_tokens=1).is_success
    server.wait_for_log("is written again; records lost: 1")
    wait_until(lambda: server.records("generation_complete"))
