"""Each way that the engine, the server or a client can fail."""

import json
import os
import select
import signal
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import psutil
import pytest

from denoised.engine.client.supervisor import MOST_FAILURES
from harness.server import CLOSING, COMMAND, SLOWEST, events_of, has_ended, wait_until
from tests.support.children import ENGINE, Children
from tests.support.hub import hub_environment, stand_in_hub


def health(server):
    response = server.http.get("/health")
    return "ok" if response.is_success else response.json()["error"]["code"]


def causes(server):
    """How each request closed. None may be missing, and none may close twice."""
    closing = [record for record in server.records() if record["event"] in CLOSING]
    seen = {record["request_id"] for record in server.records() if "request_id" in record}
    assert sorted(record["request_id"] for record in closing) == sorted(seen)
    return [r.get("cause") for r in sorted(closing, key=lambda record: record["request_id"])]


@pytest.mark.parametrize(
    "blow", [signal.SIGKILL, signal.SIGABRT, signal.SIGSTOP], ids=lambda s: s.name
)
def test_running_requests_fail_queued_ones_keep_their_place_and_the_engine_returns(
    serve, threads, tmp_path, blow
):
    children = Children(tmp_path)
    children.hold(ENGINE)
    timeout = ["--step-timeout", 3] if blow == signal.SIGSTOP else []
    server = serve("-np", 2, *timeout, prelude=children.prelude)
    expected = server.complete(max_tokens=5).json()["choices"]
    engine = server.engine
    whole = threads.submit(server.complete, max_tokens=1500, **SLOWEST)
    server.wait_for_memory(active_requests=1)
    with server.endless_request(n_ctx=3000) as stream:
        queued = []
        for _ in range(3):
            queued.append(threads.submit(server.complete, max_tokens=5))
            server.wait_for_memory(queued_requests=len(queued))
        engine.send_signal(blow)
        *_, last = events_of(stream)
    assert last["error"]["code"] == whole.result().json()["error"]["code"] == "engine_lost"
    assert whole.result().status_code == 500
    assert (health(server), server.http.get("/livez").status_code) == ("engine_restarting", 200)
    children.release()
    assert [each.result().json()["choices"] for each in queued] == [expected] * 3
    assert (health(server), has_ended(engine)) == ("ok", True)
    server.assert_all_released()
    for reply in (whole, *queued):
        server.closing_record(reply.result())
    admitted = [record["request_id"] for record in server.records("request_memory_admitted")]
    assert admitted == [1, 2, 3, 4, 5, 6]
    assert causes(server) == [None, "engine_lost", "engine_lost", None, None, None]
    assert "denoised_engine_restarts_total 1.0" in server.http.get("/metrics").text


def test_a_slow_step_is_not_taken_for_a_hang(serve, threads):
    server = serve()
    engine = server.engine
    with server.engine_paused():
        reply = threads.submit(server.complete, max_tokens=5)
        server.wait_for_memory(active_requests=1)
        time.sleep(2)  # the length of the step
    assert reply.result().json()["usage"]["completion_tokens"] == 5
    assert server.engine == engine


@pytest.mark.slow  # it waits out the pauses between the restarts
def test_a_crash_loop_ends_in_a_non_zero_exit_and_no_client_waits_for_ever(
    serve, threads, tmp_path
):
    children = Children(tmp_path)
    children.hold(ENGINE, then="os._exit(3)")
    server = serve(prelude=children.prelude)
    server.engine.kill()
    wait_until(lambda: health(server) != "ok")
    waiting = threads.submit(server.complete)
    server.wait_for_memory(queued_requests=1)
    children.release()
    assert waiting.result().json()["error"]["code"] == "shutting_down"
    assert server.process.wait(60) == 1
    assert f"giving up after {MOST_FAILURES} failures" in server.log.splitlines()[-1]
    assert all(f"again in {pause} s" in server.log for pause in (0.25, 0.5, 1, 2))
    assert causes(server) == ["shutting_down"]


def test_no_engine_outlives_a_killed_server(serve):
    server = serve(command=COMMAND)
    with server.endless_request():
        engine = server.engine
        server.process.kill()
    wait_until(lambda: has_ended(engine))


def test_the_port_answers_while_the_model_loads(serve, tmp_path, tiny_file):
    gate = threading.Event()
    with stand_in_hub({"org/slow": {"m.gguf": tiny_file.read_bytes()}}, gate) as (url, _):
        env = hub_environment(url, tmp_path)
        server = serve("-hf", "org/slow", model=None, env=env, wait=False)
        stopped = serve("-hf", "org/slow", model=None, env=env, wait=False)
        assert (health(server), server.http.get("/livez").status_code) == ("model_loading", 200)
        refused = server.complete()
        assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
        assert "denoised_healthy 0.0" in server.http.get("/metrics").text
        assert health(stopped) == "model_loading"
        stopped.process.terminate()
        assert stopped.process.wait(60) == 0
        gate.set()
        wait_until(lambda: health(server) == "ok")


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGINT], ids=lambda s: s.name)
def test_a_signal_refuses_new_and_queued_work_and_lets_running_work_finish(serve, threads, blow):
    server = serve("-np", 1, "--drain-timeout", 120, command=COMMAND)
    engine = server.engine
    engine.suspend()  # holds the request in mid-run for as long as the test needs
    with server.endless_request(max_tokens=30) as stream:
        queued = threads.submit(server.complete)
        server.wait_for_memory(queued_requests=1)
        os.killpg(server.process.pid, blow)  # the whole group, as a terminal does
        assert (queued.result().status_code, server.complete().status_code) == (503, 503)
        assert health(server) == "shutting_down"
        engine.resume()
        *_, last, done = events_of(stream)
    assert (last["usage"]["completion_tokens"], done) == (30, "[DONE]")
    assert (server.process.wait(60), has_ended(engine)) == (0, True)
    assert causes(server) == [None, "shutting_down", "shutting_down"]
    assert "Traceback" not in server.log


@pytest.mark.parametrize(("timeout", "signals", "status"), [(0.5, 1, 0), (600, 2, 143)])
def test_the_drain_ends_at_its_timeout_or_at_a_second_signal(serve, timeout, signals, status):
    server = serve("--drain-timeout", timeout)
    with server.held_request() as stream:
        server.process.terminate()
        if signals == 2:
            wait_until(lambda: health(server) == "shutting_down")
            server.process.terminate()
        *_, last = events_of(stream)
    assert (last["error"]["code"], server.process.wait(60)) == ("shutting_down", status)
    assert causes(server) == ["shutting_down"]


def connect(server):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    client.settimeout(60)
    client.connect(("127.0.0.1", urlsplit(server.url).port))
    return client


def post(body, length=None):
    head = f"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


@pytest.mark.parametrize(
    "start",
    [b"", b"GET /health HTTP/1.1\r\nX-Slow: ", post("{", 10**6)],
    ids=["silent", "headers", "body"],
)
def test_a_client_that_sends_slowly_is_cut_off_and_others_are_served(serve, start):
    server = serve("--client-timeout", 1)
    with connect(server) as slow, pytest.raises(ConnectionError):
        slow.sendall(start)
        for _ in range(5000):
            assert server.complete(max_tokens=1).is_success
            if start:
                slow.sendall(b" ")
                select.select([slow], [], [], 0.1)
            elif not slow.recv(1):
                raise ConnectionResetError
    server.assert_all_released()


def test_a_huge_header_is_refused(tiny):
    with connect(tiny) as client, suppress(ConnectionError):
        client.sendall(b"GET /health HTTP/1.1\r\nX-Huge: " + b"x" * (1 << 20))
        assert client.recv(12) == b"HTTP/1.1 400"
    assert tiny.http.get("/health").is_success


@pytest.mark.slow  # it waits out the client's timeout
def test_a_client_that_stops_reading_holds_no_context_and_is_cut_off(serve):
    server = serve("--client-timeout", 10, "--alias", "m" * 4000)  # 12 MB of chunks in all
    body = {
        "prompt": "x",
        "max_tokens": 1000,
        "n": 3,
        "diffusion_steps": 1,
        "stream": True,
        "stream_chunk_chars": 1,
    }
    with connect(server) as stalled:
        stalled.sendall(post(json.dumps(body)))
        wait_until(lambda: server.records("generation_complete"))
        server.assert_all_released()
        assert server.complete(max_tokens=1).is_success
        process, port = psutil.Process(server.process.pid), stalled.getsockname()[1]
        wait_until(lambda: port not in {c.raddr.port for c in process.net_connections() if c.raddr})


# After one signal the server waits 5 s for the reader.
@pytest.mark.parametrize("signals", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_stalled_reader_does_not_spoil_a_shutdown(serve, signals):
    server = serve("--alias", "m" * 4000)
    body = {"prompt": "x", "max_tokens": 1000, "n": 3, "diffusion_steps": 1, "stream": True}
    with connect(server) as stalled:
        stalled.sendall(post(json.dumps(body | {"stream_chunk_chars": 1})))
        wait_until(lambda: server.records("generation_complete"))
        for _ in range(signals):
            server.process.terminate()
            server.wait_for_log("finishing the running requests")
        assert server.process.wait(60) in (0, 128 + signal.SIGTERM)
    assert "Traceback" not in server.log and causes(server) == [None]


def test_an_idle_connection_outlasts_the_clients_deadline(serve):
    server = serve("--client-timeout", 0.3)
    with connect(server) as client:
        for _ in range(2):
            client.sendall(b"HEAD /livez HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert client.recv(4096).startswith(b"HTTP/1.1")
            time.sleep(0.8)
