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
from denoised.settings.runtime import RuntimeOptions

log = structlog.get_logger()

_FLASH = {"on": True, "off": False, "auto": None}


def plan_backend(path: Path, options: RuntimeOptions, step_rows: int) -> Backend:
    """The back end knows its sizes, and has allocated nothing yet."""
    model = describe(path)
    gpus = [device for device in all_devices() if device.is_gpu]
    if not gpus and options.n_gpu_layers and "n_gpu_layers" in options.model_fields_set:
        log.warning("-ngl has no effect: this build of llama-cpp-python sees no GPU")
    shares = {gpu: float(gpu.reading().free or 1) for gpu in gpus}
    host_experts = model.layers if options.cpu_moe else options.n_cpu_moe
    placement = place(model.layers, options.n_gpu_layers, shares, host_experts)
    return _backend(model, placement, options, step_rows)


def _backend(
    model: Description, placement: Placement, options: RuntimeOptions, step_rows: int
) -> Backend:
    threads = options.threads or system.usable_cores()
    flash, network = _FLASH[options.flash_attn], model.family.network
    known_to_llama = model.family.vocabulary_as is None
    if options.backend == "llama" and not known_to_llama:
        raise StartupError(f"llama.cpp cannot run {model.family.architecture}; use --backend graph")
    if options.backend != "llama":
        try:
            if network is None:
                raise UnsupportedByGraph(f"there is no graph for {model.family.architecture}")
            return GraphBackend(
                model.file,
                lambda weights: network(weights, step_rows),
                placement,
                threads=threads,
                flash=flash,
                repack=options.repack,
            )
        except UnsupportedByGraph as reason:
            if not known_to_llama:
                raise StartupError(f"{reason}; use another conversion of the model") from None
            if options.backend == "graph":
                raise StartupError(f"{reason}; use --backend llama") from None
            log.warning(f"{reason}; using the slower llama back end")
    return LlamaBackend(model.file, placement, threads=threads, flash=flash, repack=options.repack)
