"""What the GPU says about the graphs of the published models. Nothing is loaded or computed."""

import pytest

from denoised.models.loading import plan_backend
from denoised.runtime.devices import imagined_gpus
from denoised.settings import Settings
from harness.ggufs import published


@pytest.fixture(autouse=True)
def large_bindings(monkeypatch):
    monkeypatch.setenv("LARGE_BINDINGS", "1")  # see harness/vulkan/build


@pytest.mark.quick
@pytest.mark.parametrize("flash", ["on", "off"])
@pytest.mark.parametrize("name", published.NAMES)
def test_no_operation_falls_back_to_the_cpu(published_file, name, flash):
    backend = plan_backend(published_file(name), Settings(flash_attn=flash))
    assert backend.placement.gpus and backend.declined_operations() == []
    backend.free()


@pytest.mark.parametrize(
    "options",
    [{}, {"max_concurrent": 1}, {"n_gpu_layers": 9}, {"cpu_moe": True}, {"flash_attn": "off"}],
    ids=str,
)
@pytest.mark.parametrize(
    "name", [pytest.param(published.GEMMA, marks=pytest.mark.quick), *published.NAMES[1:]]
)
def test_an_imagined_gpu_needs_no_less_than_this_one(gpu, published_file, name, options):
    def needs(device):
        backend = plan_backend(published_file(name), Settings(**options), gpus=[device])
        footprint = backend.footprint(32768)
        backend.free()
        pools = (footprint.pool(1, tokens) for tokens in (256, 2048, 8192, 32768))
        return [(footprint.weights + pool)[device.name] for pool in pools]

    (imagined,) = imagined_gpus([24 << 30])
    for planned, real in zip(needs(imagined), needs(gpu), strict=True):
        assert real <= planned
