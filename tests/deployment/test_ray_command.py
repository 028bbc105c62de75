"""The Ray command of the docs, as it is typed. It needs the `ray` extra: scripts/environment ray"""

import re
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from denoised.fetch.catalogue import resolve
from harness.server import PATIENCE, environment, wait_until
from tests.support.hub import hub_environment, stand_in_hub
from tests.support.rpc import rpc_server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]

PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"
PORT = 8000  # Ray's default, as the command names none
URL = f"http://127.0.0.1:{PORT}"


def test_serve_run_answers_a_chat_on_a_gpu(tmp_path, toy_file):
    socket.create_server(("127.0.0.1", PORT)).close()  # fails if another program listens there
    (typed,) = re.findall(r"^serve run .*", PAGE.read_text(), re.MULTILINE)
    repository, quant = resolve("diffusiongemma")
    files = {repository: {f"toy-{quant}.gguf": toy_file.read_bytes()}}
    with stand_in_hub(files) as (hub, _), rpc_server() as gpu:
        host = hub_environment(hub, tmp_path / "hub") | {
            "PATH": f"{Path(sys.prefix) / 'bin'}:{environment()['PATH']}",
            "CUDA_VISIBLE_DEVICES": "0",
            "DENOISED_RPC": gpu,
            "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}',
        }
        with subprocess.Popen(shlex.split(typed), env=environment(host), cwd=tmp_path) as ray:

            def healthy():
                assert ray.poll() is None
                with suppress(httpx.TransportError):
                    return httpx.get(f"{URL}/health").status_code == 200

            try:
                wait_until(healthy)
                body = {"messages": [{"role": "user", "content": "Hi"}]}
                reply = httpx.post(f"{URL}/v1/chat/completions", json=body, timeout=PATIENCE)
                memory = httpx.get(f"{URL}/memory").json()
            finally:
                ray.terminate()
    assert reply.json()["choices"][0]["message"]["content"] == "Hello there!"
    assert memory["gpu_memory_detected"]
    assert len(list(tmp_path.glob("audit.*.jsonl"))) == 1
