"""These tests need one of ggml's GPU back ends. scripts/gpu/test finds or builds one."""

import pytest

from denoised.runtime.devices import choose_gpus


@pytest.fixture(scope="session", autouse=True)
def gpu():
    gpus = choose_gpus([], [])
    if not gpus:  # every comparison would be of the CPU with itself
        pytest.exit("there is no GPU to use; run scripts/gpu/test", returncode=1)
    return gpus[0]
