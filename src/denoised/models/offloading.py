"""Chooses how much of a model goes on the GPUs: what the flags say, or else the most that fits.

Experts leave first, as a step uses only some of them. Whole layers leave only when all experts
have. Whatever leaves also makes room for a long request.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import accumulate

from denoised.host.footprint import Fit
from denoised.models.description import Description
from denoised.runtime.devices import Device
from denoised.runtime.placement import OUTPUT, Placement, is_expert, layer_of, place
from denoised.settings import Settings


def choose_placement(
    model: Description,
    settings: Settings,
    shares: dict[Device, float],
    fit_of: Callable[[Placement], Fit] | None,
) -> Placement:
    """`fit_of` sizes a placement, and holds it against the memory. Without it everything fits."""
    everything = model.layers + 1  # the output layer counts too
    given_experts = _given_host_experts(model, settings)
    may_upload = settings.op_offload is not False
    wanted = settings.n_gpu_layers
    # A size from --model-memory-mb stays the same wherever the layers are.
    if wanted != "auto" or not shares or not fit_of or settings.model_memory_mb:
        offloaded = wanted if isinstance(wanted, int) and wanted >= 0 else everything
        return place(model.layers, offloaded, shares, given_experts or 0, may_upload=may_upload)

    def placed(offloaded: int, host_experts: int) -> Placement:
        own_shares = shares
        if host_experts and offloaded == everything and not any(settings.tensor_split):
            own_shares = _balanced(model, shares, host_experts)
        return place(model.layers, offloaded, own_shares, host_experts, may_upload=may_upload)

    expert_counts = range(model.layers + 1) if given_experts is None else [given_experts]
    with_all_layers = [placed(everything, count) for count in expert_counts]
    with_fewer = [placed(count, expert_counts[-1]) for count in reversed(range(everything))]
    return _fastest(with_all_layers, with_fewer, cache(fit_of))


def _fastest(
    with_all_layers: list[Placement], with_fewer: list[Placement], fit: Callable[[Placement], Fit]
) -> Placement:
    """Both lists have the fastest placement first."""
    # Moving a whole layer slows every step much more, so a long request alone is no reason to.
    all_layers_start = fit(with_all_layers[0]).starts or fit(with_all_layers[-1]).starts
    placements = with_all_layers if all_layers_start else with_fewer

    def first(is_enough: Callable[[Fit], bool]) -> Placement:
        last = len(placements) - 1
        if not last or is_enough(fit(placements[0])):
            return placements[0]
        return placements[bisect_left(placements, True, 1, last, key=lambda p: is_enough(fit(p)))]

    roomy = first(lambda found: found.holds_long_request)
    if roomy.gpus and fit(roomy).starts and fit(roomy).host_holds_rest:
        return roomy
    return first(lambda found: found.starts)


def _given_host_experts(model: Description, settings: Settings) -> int | None:
    if not model.has_experts:
        return 0
    if settings.cpu_moe:
        return model.layers
    return None if settings.n_cpu_moe is None else min(settings.n_cpu_moe, model.layers)


def _balanced(
    model: Description, shares: dict[Device, float], host_experts: int
) -> dict[Device, float]:
    """Returns each GPU's count of layers, so that it gets its share of the bytes that are left."""
    sizes = Counter[int]()
    for name, tensor in model.file.tensors.items():
        layer = layer_of(name)
        if not (is_expert(name) and layer < host_experts):
            sizes[layer] += tensor.size
    layers = [*range(model.layers), OUTPUT]
    bounds = list(accumulate(shares.values()))
    gpus = list(shares)
    counts: dict[Device, float] = dict.fromkeys(gpus, 0)
    before = 0
    for layer in layers:
        middle = (before + sizes[layer] / 2) / sizes.total()
        counts[gpus[bisect_left(bounds, middle * bounds[-1])]] += 1
        before += sizes[layer]
    return counts
