from contextlib import closing
from types import SimpleNamespace

import pytest

from denoised.runtime.devices import choose_gpus
from tests.support.rpc import CountingRelay, rpc_server


@pytest.fixture(scope="session")
def two_gpus():
    """Two RPC devices. ggml cannot forget a device, so they live as long as the tests."""
    with rpc_server() as first, rpc_server() as second, closing(CountingRelay(second)) as relay:
        names = [gpu.name for gpu in choose_gpus([], [first, relay.endpoint])]
        yield SimpleNamespace(names=names, relay=relay)
