"""Kinds of card that this machine lacks: the CPU stands for each, or a fake NVML or sysfs does."""

from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import pynvml
import pytest
from structlog.testing import capture_logs

from denoised.admission.books import Reading
from denoised.admission.budget import choose_pool, hopeless
from denoised.errors import StartupError
from denoised.host import cards
from denoised.host.footprint import HOST, MIB, GpuReading, Lengths
from denoised.models import loading
from denoised.models.loading import plan_backend
from denoised.runtime import devices
from denoised.runtime.devices import Device, cpu, imagined_gpus
from denoised.settings import Settings
from tests.support.files import tree

GIB = 1024 * MIB
PCI = "0000:c5:00.0"
DISCRETE, INTEGRATED = 1, 2


@dataclass(frozen=True)
class Card(Device):
    total: int = 24 * GIB

    def reading(self):
        return GpuReading(
            name=self.name, description="a stand-in", pci_id=PCI, total=self.total, free=self.total
        )


def footprint(path, card, **options):
    backend = plan_backend(path, Settings(**options), gpus=[card])
    found = backend.footprint(32768)
    backend.free()
    return found


def refusal(path, card, host):
    readings = {
        HOST: Reading(total=host, free=host),
        card.name: Reading(total=card.total, free=card.total),
    }
    lengths = Lengths(usual=8192, long=8192)
    return hopeless(choose_pool(Settings(), footprint(path, card), readings, lengths)) or ""


def test_a_mac_is_bound_by_metals_working_set_and_by_its_memory(published_file):
    path, metal = (
        published_file("DiffusionGemma"),
        Card(handle=cpu().handle, name="MTL0", kind=DISCRETE, library="MTL"),
    )
    assert refusal(path, metal, 32 * GIB) == ""
    assert refusal(path, replace(metal, total=16 * GIB), 24 * GIB).startswith("MTL0 memory")
    assert refusal(path, metal, 16 * GIB).startswith("CPU memory")


def test_weights_in_an_apus_carve_out_cost_the_host_nothing(published_file, tmp_path, monkeypatch):
    path, apu = (
        published_file("DiffusionGemma"),
        Card(handle=cpu().handle, name="Vulkan0", kind=INTEGRATED, library="Vulkan"),
    )
    monkeypatch.setattr(cards, "drm_memory", partial(cards.drm_memory, root=tmp_path))
    assert refusal(path, apu, 8 * GIB).startswith("CPU memory")
    sizes = {"mem_info_vram_total": str(24 * GIB), "mem_info_vram_used": "0"}
    (tmp_path / "sys/class/drm/card0").mkdir(parents=True)
    (tmp_path / "sys/class/drm/card0/device").symlink_to(tree(tmp_path / PCI, sizes))
    assert refusal(path, apu, 8 * GIB) == ""


def test_weights_that_are_uploaded_are_pinned_unless_they_must_stay_mapped(published_file):
    def mapped_share(**options):
        found = footprint(
            published_file("LLaDA-MoE"), *imagined_gpus([24 * GIB]), cpu_moe=True, **options
        )
        return found.mapped / found.weights[HOST]

    assert mapped_share() < 0.1  # the embedding table
    assert mapped_share(repack=False) == mapped_share(op_offload=False, repack=False) == 1


def test_layers_on_the_host_stay_mapped_where_a_gpu_can_take_them(published_file, monkeypatch):
    monkeypatch.setattr(loading, "amx_is_broken", lambda: False)  # nothing is computed
    card = Card(handle=cpu().handle, name="GPU", kind=DISCRETE, library="Vulkan")
    usual, repacked = (
        footprint(published_file("LLaDA-8B"), card, n_gpu_layers=9, repack=each)
        for each in (None, True)
    )
    assert usual.mapped == usual.weights[HOST] > repacked.mapped


@pytest.mark.parametrize(
    ("name", "inputs"), [("Dream-7B", 18944), ("RND1", 8 * 2048)], ids=["dense", "experts"]
)
def test_a_gpus_compute_buffer_has_room_to_quantise_the_widest_input(published_file, name, inputs):
    path, rows = published_file(name), 32768
    card = Card(handle=cpu().handle, name="GPU", kind=DISCRETE, library="Vulkan")
    compute_buffer = footprint(path, card).compute_buffer.at(rows)
    # The stand-in's graphs are the CPU's, so the host's share is about the graphs' own.
    assert compute_buffer["GPU"] - compute_buffer[HOST] * 8 // 9 > rows * inputs * 9 // 8


@pytest.fixture
def host(monkeypatch, tmp_path):
    """One where ggml has no GPU. Append to `nvidia` to give it a card."""

    def handle(index):
        if not found.nvidia:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        return found.nvidia[index]

    found = SimpleNamespace(nvidia=[], root=tmp_path)
    for name, fake in (("nvmlInit", dict), ("nvmlDeviceGetHandleByIndex", handle)):
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", str)
    monkeypatch.setattr(cards, "amd_card", partial(cards.amd_card, tmp_path))
    only = [cpu()]
    monkeypatch.setattr(devices, "all_devices", lambda *_: only)
    monkeypatch.setattr(devices, "library_folder", lambda: tmp_path)
    for api in ("CUDA", "HIP", "GGML_VK"):
        monkeypatch.delenv(f"{api}_VISIBLE_DEVICES")
    return found


def warnings(path, **options):
    with capture_logs() as logs:
        plan_backend(path, Settings(**options)).free()
    return [each["event"] for each in logs if each["log_level"] == "warning"]


def test_a_card_that_the_build_cannot_use_gets_one_line_with_the_cure(host, tiny_file):
    assert warnings(tiny_file) == []
    host.nvidia.append("NVIDIA L4")
    (line,) = warnings(tiny_file)
    assert "NVIDIA L4" in line and "-m denoised.install" in line
    with pytest.raises(StartupError, match=r"NVIDIA L4.*-m denoised.install"):
        warnings(tiny_file, require_gpu=True)
    (host.root / "libggml-cuda.so").touch()
    (line,) = warnings(tiny_file)
    assert "cannot open NVIDIA L4" in line and "update the driver" in line


def test_an_amd_card_counts_once_its_device_file_is_there(host, tiny_file):
    tree(host.root, {"sys/class/drm/renderD128/device/mem_info_vram_total": str(16 * GIB)})
    assert warnings(tiny_file) == []
    tree(host.root, {"dev/dri/renderD128": ""})
    assert "-DGGML_VULKAN=ON" in warnings(tiny_file)[0]


def test_whoever_chose_the_cpu_is_not_warned(host, tiny_file, monkeypatch):
    host.nvidia.append("NVIDIA L4")
    assert warnings(tiny_file, n_gpu_layers=0) == warnings(tiny_file, device="none") == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert warnings(tiny_file) == []
