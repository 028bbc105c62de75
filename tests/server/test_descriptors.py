"""A server that may open only 64 files."""

import resource
import ssl
from contextlib import ExitStack

import httpx
import psutil
import pytest
import trustme

from harness.server import PATIENCE, events_of, wait_until
from tests.server.test_faults import connect, health, post

HARD_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def open_files(soft=64, hard=64):
    """A prelude that sets the server's limits."""
    return f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("kind", ["silent", "handshake", "body"])
def test_idle_connections_make_way_for_clients_workers_and_a_restart(serve, stack, tmp_path, kind):
    flags, context = ["--client-timeout", 600], ssl.create_default_context()
    if kind == "handshake":
        (authority := trustme.CA()).configure_trust(context)
        pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        pem.write_to_path(tmp_path / "pem")
        flags += ["--ssl-cert-file", tmp_path / "pem"]
    server = serve(*flags, prelude=open_files())
    process, engine = psutil.Process(server.process.pid), server.engine
    process.suspend()  # so that they arrive as one burst
    idle = [stack.enter_context(connect(server)) for _ in range(24 if kind == "body" else 100)]
    for each in idle:
        each.sendall({"silent": b"", "handshake": b"\x16\x03", "body": post("{", 99)}[kind])
    process.resume()
    client = stack.enter_context(httpx.Client(verify=context, timeout=PATIENCE))

    def choose():
        response = client.post(f"{server.url}/completion", json={"prompt": "x", "choice": ["yes"]})
        return response.status_code != 503 and [response]

    client.get(f"{server.url}/health").raise_for_status()
    engine.kill()
    server.wait_for_log("running again")
    # A body counts as idle only once it has stalled for a while. Until then we may be refused.
    assert server.closing_record(wait_until(choose)[0])["event"] == "generation_complete"
    still_open = {each.raddr.port for each in process.net_connections() if each.raddr}
    is_open = [each.getsockname()[1] in still_open for each in idle]
    # The bodies of one burst are read in any order, so any of them may be the longest idle.
    assert not all(is_open[: 16 if kind == "body" else 1]) and is_open[-1]
    assert "Traceback" not in server.log and "Too many open files" not in server.log


def test_requests_beyond_the_connections_are_refused_and_none_is_cut(serve, stack):
    server = serve("-np", 1, prelude=open_files())
    stream = stack.enter_context(server.endless_request())
    server.engine.suspend()
    stack.callback(server.engine.resume)
    clients = [stack.enter_context(connect(server)) for _ in range(11)]
    for client in clients:
        client.sendall(post('{"prompt": "x", "max_tokens": 1}'))
    server.wait_for_memory(queued_requests=11)
    for _ in range(10):
        stack.enter_context(connect(server))
    with httpx.Client(base_url=server.url, timeout=PATIENCE) as late:
        refused = late.post("/completion", json={"prompt": "x"})
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert server.closing_record(refused)["cause"] == "too_many_connections"
    assert health(server) == "ok"
    server.engine.resume()
    assert "choices" in next(events_of(stream))
    stream.close()
    assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
    wait_until(lambda: server.complete(max_tokens=1).is_success)


def test_the_soft_limit_is_raised(serve):
    server = serve(prelude=open_files(hard=HARD_LIMIT))
    limits = psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE)
    assert limits == (HARD_LIMIT, HARD_LIMIT)
