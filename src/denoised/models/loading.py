"""Chooses the back end and the devices for a file. Only the engine's process may call this."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress

import structlog

from denoised.errors import StartupError, UnsupportedByGraph
from denoised.host.cpus import usable_cores
from denoised.host.footprint import Footprint, GpuReading
from denoised.host.system import is_x86, warn_once
from denoised.models.adapter import with_adapter
from denoised.models.description import Description, describe
from denoised.runtime import kernels
from denoised.runtime.amx import amx_is_broken
from denoised.runtime.backend import Backend
from denoised.runtime.devices import Device, choose_gpus, unusable_card
from denoised.runtime.gguf_file import Source
from denoised.runtime.graph_backend import GraphBackend
from denoised.runtime.llama_backend import LlamaBackend
from denoised.runtime.placement import Placement, place
from denoised.runtime.weights import HostLayout
from denoised.settings import Settings

log = structlog.get_logger()

Fits = Callable[[Footprint, list[GpuReading]], bool]

_FLASH = {"on": True, "off": False, "auto": None}


def plan_backend(
    source: Source,
    settings: Settings,
    fits: Fits = lambda *_: True,
    gpus: list[Device] | None = None,
) -> Backend:
    """Returns a back end that is sized but not yet allocated. `fits` decides `-ngl auto`."""
    model = _with_adapter(describe(source), settings)
    shares = _shares(settings, gpus_in_use(settings, gpus))
    host_experts = _layers_with_host_experts(model, settings)
    stored = sum(tensor.size for tensor in model.file.tensors.values())
    if settings.repack is None and not shares and 0 < settings.model_memory_mb << 20 < stored:
        # Only mapped weights can take less memory than their file.
        settings = settings.model_copy(update={"repack": False})
    settings = settings.model_copy(update={"backend": _backend_name(model, settings)})

    if (
        not shares
        and settings.cpu_kernels == "auto"
        and model.file.is_quantised
        and not kernels.available()
    ):
        log.info(
            "using ggml's CPU kernels: denoised's own need a processor with AVX2, "
            "and a C++ compiler when the package is installed"
        )

    def offloading(layers: int) -> Backend:
        placed = place(model.layers, layers, shares, host_experts, may_upload=settings.op_offload)
        return _backend(model, placed, settings)

    def too_many(layers: int) -> bool:
        trial = offloading(layers)
        footprint = trial.footprint(model.longest(settings))
        trial.free()
        return not fits(footprint, trial.placement.readings())

    wanted = settings.n_gpu_layers
    everything = model.layers + 1  # the output layer counts too
    if wanted == "auto" and shares:
        return offloading(bisect_left(range(1, everything + 1), True, key=too_many))
    return offloading(wanted if isinstance(wanted, int) and wanted >= 0 else everything)


def _layers_with_host_experts(model: Description, settings: Settings) -> int:
    if not model.has_experts:
        return 0
    return model.layers if settings.cpu_moe else min(settings.n_cpu_moe, model.layers)


def _with_adapter(model: Description, settings: Settings) -> Description:
    if not (path := settings.draft_adapter):
        return model
    if (rope := model.family.adapter_rope) is None:
        name = model.family.architecture
        raise StartupError(
            f"--draft-adapter is for self-speculation, which {name} cannot do; remove the option"
        )
    return replace(model, file=with_adapter(model.file, path, rope))


def gpus_in_use(settings: Settings, offered: list[Device] | None = None) -> list[Device]:
    """Returns the GPUs that the options choose. This opens none, and needs no model."""
    gpus = offered or choose_gpus(settings.device, settings.rpc)
    if not gpus:
        if settings.require_gpu:
            advice = unusable_card() or "in Docker add --gpus all"
            raise StartupError(
                f"--require-gpu is set, but there is no GPU to use; {advice}; "
                "or allow the CPU with --no-require-gpu"
            )
        return []
    if settings.split_mode == "none":
        if settings.main_gpu >= len(gpus):
            raise StartupError(f"--main-gpu must be below {len(gpus)}; see --list-devices")
        gpus = [gpus[settings.main_gpu]]
    elif any(settings.tensor_split[len(gpus) :]):
        raise StartupError(f"--tensor-split has more shares than the {len(gpus)} GPUs in use")
    elif any(settings.tensor_split):
        gpus = list(compress(gpus, settings.tensor_split))
    return gpus if settings.n_gpu_layers else []


def _shares(settings: Settings, gpus: list[Device]) -> dict[Device, float]:
    if not gpus and settings.n_gpu_layers:
        if settings.device != ["none"] and (advice := unusable_card()):
            log.warning(f"running on the CPU: {advice}")
        elif "n_gpu_layers" in settings.model_fields_set:
            log.warning("-ngl has no effect: there is no GPU to use")
    given = [share for share in settings.tensor_split if share]
    return dict(zip(gpus, given or [gpu.reading().free or 1 for gpu in gpus], strict=False))


def _backend_name(model: Description, settings: Settings) -> str:
    architecture = model.family.architecture
    known_to_llama = model.family.known_to_llama
    if settings.backend == "llama":
        if not known_to_llama:
            raise StartupError(f"llama.cpp cannot run {architecture}; use --backend graph")
        return "llama"
    try:
        unpacked = settings.model_copy(update={"repack": False})
        _backend(model, place(model.layers, 0, {}), unpacked).free()
    except UnsupportedByGraph as reason:
        if not known_to_llama:
            raise StartupError(f"{reason}; use another GGUF conversion of the model") from None
        if settings.backend == "graph":
            raise StartupError(f"{reason}; use --backend llama") from None
        log.warning(f"{reason}; using the slower llama back end")
        return "llama"
    return "graph"


def _repacks(model: Description, placement: Placement, settings: Settings) -> bool:
    # ggml cannot upload repacked weights, so large batches would stay on the CPU.
    useful = model.family.method.facts.has_narrow_steps and not placement.uploads_host_layers
    # On x86, repacked K-quants miss ggml's tiled kernels, which a full pass needs more.
    if model.file.has_k_quants and is_x86():
        useful = False
    if not (useful if settings.repack is None else settings.repack):
        return False
    if not (model.file.is_quantised and amx_is_broken()):
        return True
    if settings.repack:
        warn_once("--repack has no effect: this build's AMX code crashes; rebuild it with GCC 14")
    return False


def _kernels(settings: Settings) -> kernels.Kernels | None:
    wanted = settings.cpu_kernels
    found = kernels.available()
    if wanted not in ("auto", "ggml", *found):
        raise StartupError(
            f"--cpu-kernels: this processor cannot run {wanted}, or the package was built without "
            f"a C++ compiler; use one of: {', '.join([*found, 'ggml'])}"
        )
    if wanted == "auto":
        return next(iter(found.values()), None)  # the fastest is first
    return found.get(wanted)


def _backend(model: Description, placement: Placement, settings: Settings) -> Backend:
    threads = max(settings.threads, 0) or usable_cores()
    flash = _FLASH[settings.flash_attn]
    repack = _repacks(model, placement, settings)
    if settings.backend == "llama":
        return LlamaBackend(model.file, placement, threads=threads, flash=flash, repack=repack)
    pin = placement.uploads_host_layers and settings.repack is not False
    ours = _kernels(settings)
    # A GPU cannot upload packed weights.
    packs = not placement.uploads_host_layers if settings.repack is None else settings.repack
    step_rows = model.step_rows(settings)
    shape = model.shape(settings)
    return GraphBackend(
        model.file,
        lambda weights: model.family.network(weights, step_rows),
        placement,
        threads=threads,
        flash=flash,
        kernels=ours,
        layout=HostLayout(
            kernels=ours if packs else None,
            repack=repack,
            pin=pin,
            float_kernels=None if placement.gpus else ours,
        ),
        largest_step=partial(shape.largest_step, step_rows=step_rows),
        batch_width=model.batch_width(settings),
        most_requests=model.most_requests(settings),
        always_transposed=shape.needs_transposed_table,
    )
