import os

import pytest
from hypothesis import settings

from denoised.fetch.starter import starter_path
from denoised.telemetry.logs import configure_logs
from tests.support.cases import DATA
from tests.support.rpc import RPC_FOLDER
from tests.support.server import Server
from tests.support.tiny import write_masked

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
configure_logs("warning")
os.environ["GGML_BACKEND_PATH"] = str(RPC_FOLDER / "libggml-rpc.so")


@pytest.fixture(scope="session")
def starter_file():
    return starter_path()


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    return write_masked(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def toy_file():
    return DATA / "toy-canvas.gguf"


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
    """One server for all tests. Each test must leave its books balanced."""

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
        server.assert_books_balance()

    return process, checked


starter_process, starter = shared_server("starter", None)
tiny_process, tiny = shared_server("tiny", "tiny_file")
toy_process, toy = shared_server("toy", "toy_file")
