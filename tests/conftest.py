import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import settings

from denoised.fetch.starter import starter_path
from denoised.runtime.devices import choose_gpus
from denoised.telemetry.logs import configure_logs
from harness import forks
from harness.cases import DATA
from harness.ggufs import published
from harness.ggufs.tiny import write_masked
from harness.server import Server
from tests.support.rpc import RPC_FOLDER, CountingRelay, rpc_server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
configure_logs("warning")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/gpu, and nothing else")
    parser.addoption(
        "--require-tools", action="store_true", help="fail, not skip, without Chromium or Ray"
    )


def pytest_configure(config):
    # The tests start hundreds of processes, and several at once.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if not config.getoption("gpu"):  # these tests expect a CPU, also on a host with a card
        os.environ["GGML_BACKEND_PATH"] = str(RPC_FOLDER / "libggml-rpc.so")
        os.environ.update({f"{api}_VISIBLE_DEVICES": "" for api in ("CUDA", "HIP", "GGML_VK")})


@pytest.fixture(scope="session", autouse=True)
def fork_server(request):
    if not request.config.getoption("gpu"):  # a GPU's driver may not survive a fork
        forks.enable()


def pytest_ignore_collect(collection_path, config):
    if collection_path.match("tests/page") and config.getoption("gpu"):
        return True  # its conftest needs Playwright, which the offline bundle lacks
    if collection_path.match("test_*.py"):
        return (collection_path.parent.name == "gpu") != config.getoption("gpu") or None
    return None


@pytest.fixture(scope="session")
def starter_file():
    return starter_path()


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """A masked model that never ends a reply. Like the starter's, its file sets a limit."""
    path = tmp_path_factory.mktemp("tiny") / "tiny.gguf"
    return write_masked(path, keys={"diffusion.default_limit": 256})


@pytest.fixture(scope="session")
def toy_file():
    return DATA / "toy-canvas.gguf"


@pytest.fixture(scope="session")
def published_file(tmp_path_factory):
    """Gives a file of a published model's shapes, with a hole where its weights would be."""
    return partial(published.model_file, folder=tmp_path_factory.mktemp("published"), sparse=True)


@pytest.fixture(scope="session")
def two_gpus():
    """Two RPC devices. ggml cannot forget a device, so they live as long as the tests."""
    with rpc_server() as first, rpc_server() as second, closing(CountingRelay(second)) as relay:
        names = [gpu.name for gpu in choose_gpus([], [first, relay.endpoint])]
        yield SimpleNamespace(names=names, relay=relay)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(200) as pool:
        yield pool


@pytest.fixture
def serve(tmp_path_factory, tiny_file):
    """Starts a server of the test's own, by default on the tiny model."""
    servers = []

    def start(*flags, model=tiny_file, **options):
        named = ["-m", model] if model else []
        servers.append(Server(tmp_path_factory.mktemp("server"), *named, *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


def shared_server(name, model):
    """One server for all tests. Each test must release all that it reserved."""

    @pytest.fixture(scope="session", name=f"{name}_process")
    def process(request, tmp_path_factory):
        flags = ["-m", request.getfixturevalue(model)] if model else []
        with Server(tmp_path_factory.mktemp(name), *flags) as server:
            yield server
            assert "Traceback" not in server.log

    @pytest.fixture(name=name)
    def checked(request):
        server = request.getfixturevalue(f"{name}_process")
        yield server
        server.assert_all_released()

    return process, checked


starter_process, starter = shared_server("starter", None)
tiny_process, tiny = shared_server("tiny", "tiny_file")
toy_process, toy = shared_server("toy", "toy_file")
