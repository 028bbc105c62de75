"""Chooses the back end and the devices for a file. Only the engine's process may call this."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress

import structlog

from denoised.errors import StartupError, UnsupportedByGraph
from denoised.host.cpus import usable_cores
from denoised.host.footprint import HOST, Fit, Footprint, GpuReading
from denoised.host.system import is_x86, warn_once
from denoised.models.adapter import with_adapter
from denoised.models.description import Description, describe
from denoised.models.offloading import choose_placement
from denoised.models.vision import image_memory, projector_for
from denoised.runtime import kernels
from denoised.runtime.amx import amx_is_broken
from denoised.runtime.backend import Backend
from denoised.runtime.devices import Device, choose_gpus, cpu, unusable_card
from denoised.runtime.expert_timing import time_host_experts
from denoised.runtime.gguf_file import Source
from denoised.runtime.graph_backend import GraphBackend
from denoised.runtime.image_encoder import ImageEncoder
from denoised.runtime.llama_backend import LlamaBackend
from denoised.runtime.placement import Placement, place
from denoised.runtime.weights import HostLayout
from denoised.settings import Settings

log = structlog.get_logger()

Fits = Callable[[Footprint, list[GpuReading]], Fit]

_FLASH = {"on": True, "off": False, "auto": None}
_TIMED_CONTEXT = 512
_STEPS_A_CHUNK = 6  # an agent's turn prefills some 4 chunks, and then takes some 24 steps


def plan_backend(
    source: Source,
    settings: Settings,
    fits: Fits | None = None,
    gpus: list[Device] | None = None,
    *,
    may_measure: bool = False,
) -> Backend:
    """Returns a back end that is sized but not yet allocated. `fits` decides `-ngl auto`.

    With `may_measure`, a layer of experts in host memory may be loaded and timed.
    """
    model = _with_adapter(describe(source), settings)
    shares = _shares(settings, gpus_in_use(settings, gpus))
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

    def fit_of(placement: Placement) -> Fit:
        assert fits
        trial = _backend(model, placement, settings)
        footprint = trial.footprint(model.lengths(settings).long)
        trial.free()
        return fits(footprint, placement.readings())

    placement = choose_placement(model, settings, shares, fit_of if fits else None)
    if shares and not placement.gpus:
        names = " and ".join(gpu.name for gpu in shares)
        reason = f"not even one layer fits in the memory that is free on {names}"
        if settings.require_gpu:
            raise StartupError(f"--require-gpu is set, but {reason}; run denoised plan")
        log.warning(f"running on the CPU: {reason}")
    if may_measure and settings.op_offload is None and settings.backend == "graph":
        placement = _faster_for_host_experts(model, placement, settings)
    return _backend(model, placement, settings)


def _faster_for_host_experts(
    model: Description, uploading: Placement, settings: Settings
) -> Placement:
    """Chooses between uploading the host's experts and computing them on the CPU."""
    has_host_layers = HOST in uploading.device_layers
    if has_host_layers or not (
        uploading.uploads_host_layers and uploading.host_experts(model.file)
    ):
        return uploading
    shape = model.shape(settings)
    chunk = len(shape.largest_step(_TIMED_CONTEXT, model.step_rows(settings)).tokens)
    step = shape.growth_unit if shape.has_prefill else chunk

    def seconds(placement: Placement) -> float:
        layout = _host_layout(model, placement, settings)
        chunk_seconds, step_seconds = time_host_experts(
            model.file, placement, layout, threads=_threads(settings), steps=(chunk, step)
        )
        return (chunk_seconds + _STEPS_A_CHUNK * step_seconds) / (1 + _STEPS_A_CHUNK)

    computing = replace(uploading, may_upload=False)
    uploaded = seconds(uploading)
    computed = seconds(computing)
    choice = "uploaded" if uploaded <= computed else "computed by the CPU"
    log.info(
        f"the experts in host memory will be {choice}: a layer of them takes "
        f"{1000 * uploaded:.1f} ms when uploaded, and {1000 * computed:.1f} ms on the CPU"
    )
    return uploading if uploaded <= computed else computing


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
        raise StartupError(f"--tensor-split has more shares than GPUs in use ({len(gpus)})")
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


def _threads(settings: Settings) -> int:
    return max(settings.threads, 0) or usable_cores()


def _host_layout(model: Description, placement: Placement, settings: Settings) -> HostLayout:
    ours = _kernels(settings)
    # A GPU cannot upload packed weights.
    packs = not placement.uploads_host_layers if settings.repack is None else settings.repack
    return HostLayout(
        kernels=ours if packs else None,
        repack=_repacks(model, placement, settings),
        pin=placement.uploads_host_layers and settings.repack is not False,
        float_kernels=None if placement.gpus else ours,
    )


def _backend(model: Description, placement: Placement, settings: Settings) -> Backend:
    threads = _threads(settings)
    flash = _FLASH[settings.flash_attn]
    if settings.backend == "llama":
        repack = _repacks(model, placement, settings)
        return LlamaBackend(model.file, placement, threads=threads, flash=flash, repack=repack)
    step_rows = model.step_rows(settings)
    shape = model.shape(settings)
    return GraphBackend(
        model.file,
        lambda weights: model.family.network(weights, step_rows),
        placement,
        threads=threads,
        flash=flash,
        kernels=_kernels(settings),
        layout=_host_layout(model, placement, settings),
        largest_step=partial(shape.largest_step, step_rows=step_rows),
        batch_width=model.batch_width(settings),
        most_requests=model.most_requests(settings),
        always_transposed=shape.needs_transposed_table,
        image_encoder=_image_encoder(model, placement, settings),
    )


def _image_encoder(
    model: Description, placement: Placement, settings: Settings
) -> ImageEncoder | None:
    projector = projector_for(model, settings)
    if not projector:
        return None
    device = placement.gpus[0] if placement.gpus and settings.mmproj_offload else cpu()
    memory = image_memory(projector, device, settings)
    return ImageEncoder(projector, device, memory, _threads(settings))
