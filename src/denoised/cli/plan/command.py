"""`denoised plan`: prints a plan as text or as JSON."""

import json
import tempfile
from pathlib import Path
from typing import Any

from denoised.cli.options import PlanOptions
from denoised.cli.plan.planner import Change, Plan, Planner
from denoised.cli.tables import printable, table
from denoised.fetch.locate import locate, with_projector
from denoised.fetch.options import FetchOptions
from denoised.host.footprint import MIB
from denoised.models.description import Description, describe
from denoised.settings import Settings
from denoised.settings.flags import flag
from denoised.telemetry.logs import configure_logs, stderr

Json = dict[str, Any]

_COLUMNS = {
    "weights": "Weights",
    "contexts": "KV cache",
    "scratch": "Compute buffer",
    "projector": "Projector",
    "image_buffer": "Image buffers",
    "margin": "Safety margin",
    "needed": "Needed",
    "available": "Available",
}
_PCIE_BYTES_A_SECOND = 25e9  # the best that PCIe 4.0 x16 gives
_LIMITS = {
    "concurrency": "the limit set by --max-concurrent",
    "context_pool": "--context-pool-strict allows only the warm contexts",
    "memory_limit": "no more fit within the memory limit",
    "free_memory": "no more fit in the memory that is free now",
}


def plan(options: PlanOptions, settings: Settings) -> int:
    """Prints the plan. Returns 1 if the model does not fit."""
    configure_logs(settings.log_level)
    try:
        with tempfile.TemporaryDirectory() as folder:
            fetching = FetchOptions(headers_into=Path(folder))
            path = locate(settings, fetching)
            settings = with_projector(settings, describe(path), fetching)
            planner = Planner(path, options)
            found = planner.plan(settings)
            advice = [] if found.at_once else planner.remedies(settings)
            facts = _facts(planner.model, found, advice)
    finally:
        stderr().flush()
    print(json.dumps(facts, indent=2) if options.print_json else _text(facts))
    return 0 if found.at_once else 1


def _facts(model: Description, plan: Plan, remedies: list[tuple[Change, Plan]]) -> Json:
    budget = plan.budget
    return {
        "model": budget.settings.alias or model.name,
        "architecture": model.file.architecture,
        "fits": plan.at_once > 0,
        "concurrency": plan.at_once,
        "concurrency_asked": max(budget.settings.max_concurrent, 0) or None,
        "binding_limit": plan.binding_limit,
        "longest_context": plan.reachable,
        "context_limit": plan.longest,
        "context_pool_size": budget.pool_size,
        "context_pool_n_ctx": budget.pool_tokens,
        **_offloading(plan),
        "devices": [_device(plan, name) for name in plan.readings],
        "remedies": [
            {
                "flags": " ".join(f"{flag(name)} {value}" for name, value in change.items()),
                "concurrency": other.at_once,
                "longest_context": other.reachable,
                "layers": other.placement.device_layers,
                **_offloading(other),
            }
            for change, other in remedies
        ],
    }


def _offloading(plan: Plan) -> Json:
    seconds = plan.uploaded / _PCIE_BYTES_A_SECOND
    return {
        "placement": plan.placement.describe(),
        "host_expert_layers": plan.placement.host_expert_layers,
        "uploaded_bytes_per_step": plan.uploaded,
        "upload_s_per_step": round(seconds, 3),
    }


def _device(plan: Plan, name: str) -> Json:
    budget = plan.budget
    sizes = {
        "weights": budget.model[name] + budget.grammar_index[name],
        "contexts": budget.contexts[name],
        "scratch": budget.pool[name] - budget.contexts[name],
        "projector": budget.footprint.images.weights[name],
        "image_buffer": budget.footprint.images.buffers[name],
        "margin": budget.margin,
    }
    sizes["needed"] = sum(sizes.values())
    sizes["available"] = min(plan.readings[name].free, budget.limits[name])
    in_bytes = {f"{key}_bytes": size for key, size in sizes.items()}
    return {"name": name, "layers": plan.placement.device_layers.get(name, 0), **in_bytes}


def _text(found: Json) -> str:
    columns = dict(_COLUMNS)
    if not any(device["projector_bytes"] for device in found["devices"]):
        del columns["projector"], columns["image_buffer"]
    rows = []
    for device in found["devices"]:
        sizes = [round(device[f"{key}_bytes"] / MIB) for key in columns]
        rows.append([device["name"], device["layers"], *sizes])
    heading = printable(f"Memory for {found['model']} ({found['architecture']}), in MiB:")
    devices = table(["Device", "Layers", *columns.values()], rows)
    return f"{heading}\n\n{devices}\n\n{_verdict(found)}"


def _verdict(found: Json) -> str:
    if not found["fits"]:
        remedies = found["remedies"]
        if not remedies:
            return (
                "The model does not fit. "
                "It needs more memory, or a smaller quantisation (-hf NAME:QUANT)."
            )
        ways = [f"  {remedy['flags']}  ({_gives(remedy)})" for remedy in remedies]
        heading = "The model does not fit. It would fit with the flags on any one of these lines:"
        return "\n".join([heading, *ways, *_about_uploads(remedies)])
    count = found["concurrency"]
    reason = _LIMITS[found["binding_limit"]]
    if count < (found["concurrency_asked"] or 0):
        reason = f"you asked for {found['concurrency_asked']}; lower -c to fit more contexts"
    lines = [
        f"The model fits. Concurrent short requests: {count} ({reason}).",
        _about_growth(found),
        f"Warm contexts (allocated at start-up and reused): {found['context_pool_size']}, "
        f"of {found['context_pool_n_ctx']} tokens each.",
    ]
    if len(found["devices"]) > 1:
        lines.append(f"Placement of the {found['placement']}.")
    if found["uploaded_bytes_per_step"]:
        lines.append(f"Some weights stay in host memory, which is slow: {_upload(found)}.")
    return "\n".join([*lines, *_about_uploads([found])])


def _about_growth(found: Json) -> str:
    reach = f"Longest context of one request, prompt and reply: {found['longest_context']} tokens"
    if found["longest_context"] < found["context_limit"]:
        return f"{reach} (more memory would allow {found['context_limit']})."
    return f"{reach}."


def _gives(remedy: Json) -> str:
    cost = f"; {_upload(remedy)}" if remedy["uploaded_bytes_per_step"] else ""
    return f"{remedy['concurrency']} at once, or one of {remedy['longest_context']} tokens{cost}"


def _upload(plan: Json) -> str:
    gigabytes = plan["uploaded_bytes_per_step"] / 1e9
    seconds = plan["upload_s_per_step"]
    return f"each step uploads up to {gigabytes:.1f} GB, which takes {1000 * seconds:.0f} ms"


def _about_uploads(plans: list[Json]) -> list[str]:
    if not any(plan["uploaded_bytes_per_step"] for plan in plans):
        return []
    return [
        "Upload times assume the best speed of PCIe 4.0 x16. "
        "A step uploads only the experts that it uses, "
        "and the server has the CPU compute them if it measures that to be faster."
    ]
