"""One replica on a local Ray, with room for only three requests.

This file runs as a program, because a second Ray in pytest's process fails to start.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from harness.server import PATIENCE, SLOWEST
from tests.support.rpc import free_port

ENDLESS = {"prompt": "x", "max_tokens": 4000, "stream": True} | SLOWEST


@pytest.mark.slow
def test_a_full_replica_refuses_before_ray_would_queue(local_ray, tiny_file, tmp_path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    report = tmp_path / "report.json"
    subprocess.run([sys.executable, __file__, tiny_file, report], env=env, check=True)
    assert json.loads(report.read_text()) == {
        "streams": [200, 200, 200],
        "one_more": [503, "too_many_connections"],
        "health": 200,
    }


def overfill(url):
    with httpx.Client(base_url=url, timeout=PATIENCE) as http, ExitStack() as held:
        streams = [
            held.enter_context(http.stream("POST", "/v1/completions", json=ENDLESS))
            for _ in range(3)
        ]
        refused = http.post("/v1/completions", json={"prompt": "x"})
        return {
            "streams": [stream.status_code for stream in streams],
            "one_more": [refused.status_code, refused.json()["error"]["code"]],
            "health": http.get("/health").status_code,
        }


def main(model, report):
    import ray
    from ray import serve

    from denoised import replicas

    replicas._MOST_ONGOING = 4
    port = free_port()
    ray.init(
        num_cpus=2,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=100 << 20,
    )
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        options = {"model": model, "threads": 1, "drain_timeout": 1}
        serve.run(replicas.build({"gpus_per_replica": 0, **options}))
        Path(report).write_text(json.dumps(overfill(f"http://127.0.0.1:{port}")))
    finally:
        serve.shutdown()
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
