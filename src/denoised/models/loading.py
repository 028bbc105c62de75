"""Chooses the back end and the devices for a file. Only the engine's process may call this."""

from pathlib import Path

import structlog

from denoised import system
from denoised.errors import StartupError, UnsupportedByGraph
from denoised.models.description import Description, describe
from denoised.runtime.backend import Backend
from denoised.runtime.devices import all_devices
from denoised.runtime.graph_backend import GraphBackend
from denoised.runtime.llama_backend import LlamaBackend
from denoised.runtime.placement import Placement, place
from denoised.settings import Settings

log = structlog.get_logger()

_FLASH = {"on": True, "off": False, "auto": None}


def plan_backend(path: Path, settings: Settings) -> Backend:
    """The back end knows its sizes, and has allocated nothing yet."""
    model = describe(path)
    gpus = [device for device in all_devices() if device.is_gpu]
    if not gpus and settings.n_gpu_layers and "n_gpu_layers" in settings.model_fields_set:
        log.warning("-ngl has no effect: this build of llama-cpp-python sees no GPU")
    shares = {gpu: float(gpu.reading().free or 1) for gpu in gpus}
    host_experts = model.layers if settings.cpu_moe else settings.n_cpu_moe
    placement = place(
        model.layers,
        model.layers + 1 if settings.n_gpu_layers < 0 else settings.n_gpu_layers,
        shares,
        host_experts,
    )
    return _backend(model, placement, settings)


def _backend(model: Description, placement: Placement, settings: Settings) -> Backend:
    threads = max(settings.threads, 0) or system.usable_cores()
    flash, network = _FLASH[settings.flash_attn], model.family.network
    known_to_llama = model.family.vocabulary_as is None
    if settings.backend == "llama" and not known_to_llama:
        raise StartupError(f"llama.cpp cannot run {model.family.architecture}; use --backend graph")
    if settings.backend != "llama":
        try:
            if network is None:
                raise UnsupportedByGraph(f"there is no graph for {model.family.architecture}")
            return GraphBackend(
                model.file,
                lambda weights: network(weights, model.step_rows(settings)),
                placement,
                threads=threads,
                flash=flash,
                repack=settings.repack,
            )
        except UnsupportedByGraph as reason:
            if not known_to_llama:
                raise StartupError(f"{reason}; use another conversion of the model") from None
            if settings.backend == "graph":
                raise StartupError(f"{reason}; use --backend llama") from None
            log.warning(f"{reason}; using the slower llama back end")
    return LlamaBackend(model.file, placement, threads=threads, flash=flash, repack=settings.repack)
