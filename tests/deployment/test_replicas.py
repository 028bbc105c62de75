"""Two replicas on a local Ray. It needs the `ray` extra: scripts/environment ray"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from harness.server import SLOWEST, events_of, has_ended, is_engine, wait_until
from tests.support.rpc import free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),  # Ray's own
]
SHORT = {"prompt": "x", "max_tokens": 4}
ENDLESS = {"prompt": "x", "max_tokens": 4000, "stream": True} | SLOWEST


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas")


@pytest.fixture(scope="module")
def http(local_ray, folder, tiny_file):
    import ray
    from ray import serve

    from denoised.replicas import build

    port = free_port()
    ray.init(
        num_cpus=4,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=100 << 20,
    )
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        options = {"model": str(tiny_file), "audit-log": str(folder / "audit.jsonl"), "threads": 1}
        options |= {"max_concurrent": 1, "max_queue_requests": 1, "drain_timeout": 1}
        serve.run(build({"replicas": 2, "gpus_per_replica": 0, **options}))
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
            yield client
    finally:
        serve.shutdown()
        ray.shutdown()


def records(folder):
    """By file."""
    return [
        list(map(json.loads, path.read_text().split("\n")[:-1]))
        for path in folder.glob("audit.*.jsonl")
    ]


def count(folder, **fields):
    return sum(fields.items() <= record.items() for own in records(folder) for record in own)


def replicas_engines():
    """Leaves out the engines of other tests' servers, which may descend from this process too."""
    engines = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "ServeReplica" in " ".join(process.cmdline()):
                engines += filter(is_engine, process.children())
    return engines


def test_streams_and_departures_pass_through(http, folder):
    with http.stream("POST", "/v1/completions", json=ENDLESS) as response:
        assert next(events_of(response))["choices"][0]["text"]
    wait_until(lambda: count(folder, cause="cancelled") == 1)
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/completions", json=ENDLESS | {"stream": False}, timeout=2)
    wait_until(lambda: count(folder, cause="cancelled") == 2)
    assert http.post("/v1/completions", json=SHORT | {"stream": True}).text.endswith("[DONE]\n\n")


def test_each_replica_has_a_gate_whose_429_passes_through(http, folder):
    with ExitStack() as held:
        responses = [
            held.enter_context(http.stream("POST", "/v1/completions", json=ENDLESS))
            for _ in range(5)
        ]
        refused = [each for each in responses if each.status_code == 429]
        assert refused
        assert "retry-after" in refused[0].headers
        assert [
            any(r["event"] == "request_memory_admitted" for r in own) for own in records(folder)
        ] == [True] * 2
    wait_until(
        lambda: (
            count(folder, event="request_begin")
            == count(folder, event="request_error") + count(folder, success=True)
        )
    )


def test_one_replica_is_killed_under_load_and_is_replaced(http, folder):
    statuses, stop = [], []

    def client():
        while not stop:
            with suppress(httpx.RemoteProtocolError):
                statuses.append(http.post("/v1/completions", json=SHORT).status_code)

    engines = replicas_engines()
    assert len(engines) == 2
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(2)]
        try:
            wait_until(lambda: len(statuses) > 20)
            engines[0].parent().kill()
            wait_until(
                lambda: sum(any(r.get("success") for r in own) for own in records(folder)) == 3
            )
        finally:
            stop.append(True)
        for each in clients:
            each.result()
    assert sum(status not in (200, 429) for status in statuses) <= 4  # those that it held
    assert has_ended(engines[0])
