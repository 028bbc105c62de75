"""What can be checked of the images and manifests without Docker or a cluster."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from denoised.settings.sources import load_settings
from harness.server import environment, refusal
from tests.support.rpc import free_port

ROOT = Path(__file__).parents[2]
MANIFESTS = ROOT / "configs" / "kubernetes"


def test_the_manifests_match_the_schema():
    command = [Path(sys.prefix) / "bin" / "kubernetes-validate", "--strict", *MANIFESTS.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count(" passed ")) == (0, 3), result.stdout


def test_the_pod_has_real_options_and_time_to_drain():
    pod = yaml.safe_load((MANIFESTS / "deployment.yaml").read_text())["spec"]["template"]["spec"]
    settings = load_settings(
        {}, {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
    )
    assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout + 10


def test_the_pod_has_room_for_its_model_and_an_update_needs_no_spare_gpu():
    deployment = yaml.safe_load((MANIFESTS / "deployment.yaml").read_text())["spec"]
    requests = deployment["template"]["spec"]["containers"][0]["resources"]["requests"]
    assert int(requests["ephemeral-storage"].removesuffix("Gi")) << 30 > 16.8e9
    assert deployment["strategy"]["rollingUpdate"]["maxSurge"] == 0


def test_compose_and_the_images_have_real_options():
    service = yaml.safe_load((ROOT / "configs" / "compose.yaml").read_text())["services"][
        "denoised"
    ]
    image = dict(re.findall(r"(DENOISED_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))
    settings = load_settings({}, image | service["environment"])
    assert (settings.require_gpu, settings.default_host) == (True, "0.0.0.0")
    assert int(service["stop_grace_period"][:-1]) > settings.drain_timeout


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_an_image_is_open_only_if_its_user_says_so(serve, tiny_file, target):
    stage = (ROOT / "Dockerfile").read_text().split(f" AS {target}\n")[1].split("\nFROM ")[0]
    image = dict(re.findall(r"(DENOISED_\w+)=(\S+)", stage)) | {"DENOISED_REQUIRE_GPU": "false"}
    line = refusal("-m", tiny_file, env=image)
    assert "DENOISED_API_KEY" in line and "--host 0.0.0.0" in line
    if target == "cpu":
        locked = serve(env=image | {"DENOISED_API_KEY": "k"})
        opened = serve("--host", "0.0.0.0", env=image)
        assert all(each.url.startswith("http://0.0.0.0:") for each in (locked, opened))
        assert [each.http.get("/memory").status_code for each in (locked, opened)] == [401, 200]


def test_the_cuda_image_finds_a_mounted_driver_and_keeps_compiled_kernels():
    stage = (ROOT / "Dockerfile").read_text().split(" AS cuda\n")[1].split("\nFROM ")[0]
    variables = dict(re.findall(r"(\w+)=(\S+)", stage))
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    assert Path(variables["CUDA_CACHE_PATH"]).is_relative_to(re.search(r"VOLUME (\S+)", stage)[1])


def test_the_health_check_finds_a_port_that_a_flag_gives(serve):
    server = serve("--port", free_port(), command=[Path(sys.prefix) / "bin" / "denoised"])
    # As under `docker run --init`, the first process only has the server's command line.
    absent = [sys.executable, "-c", "input()", "denoised", "--port", str(free_port())]

    def status(process):
        command = [sys.executable, ROOT / "scripts/image/healthcheck", str(process.pid)]
        return subprocess.run(command, env=environment(), capture_output=True).returncode

    with subprocess.Popen(absent, stdin=subprocess.PIPE) as init:
        statuses = status(server.process), status(init)
        init.kill()
    assert statuses == (0, 1)
