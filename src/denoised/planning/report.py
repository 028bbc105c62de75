"""A plan as JSON, and as text."""

from typing import Any

from denoised.footprint import MIB
from denoised.models.description import Description
from denoised.planning.planner import Change, Plan
from denoised.settings.flags import flag
from denoised.tables import printable, table

Json = dict[str, Any]

_COLUMNS = {
    "weights": "Weights",
    "contexts": "Contexts",
    "scratch": "Scratch",
    "margin": "Margin",
    "needed": "Needed",
    "available": "Available",
}
_LIMITS = {
    "concurrency": "--max-concurrent allows no more",
    "context_pool": "one in each warm context; -np asks for more",
    "memory_limit": "memory holds no more",
    "free_memory": "free memory holds no more",
}


def facts(model: Description, plan: Plan, remedies: list[tuple[Change, Plan]]) -> Json:
    budget = plan.budget
    return {
        "model": budget.settings.alias or model.name,
        "architecture": model.file.architecture,
        "fits": plan.at_once > 0,
        "concurrency": plan.at_once,
        "concurrency_asked": max(budget.settings.max_concurrent, 0) or None,
        "binding_limit": plan.binding_limit,
        "context_pool_size": budget.pool_size,
        "context_pool_n_ctx": budget.pool_tokens,
        "devices": [_device(plan, name) for name in plan.readings],
        "remedies": [
            {
                "flags": " ".join(f"{flag(name)} {value}" for name, value in change.items()),
                "concurrency": other.at_once,
                "layers": other.layers,
            }
            for change, other in remedies
        ],
    }


def _device(plan: Plan, name: str) -> Json:
    budget = plan.budget
    standing = budget.footprint.standing_scratch(budget.pool_size, budget.pool_tokens)
    scratch = min(standing[name], budget.pool[name])
    sizes = {
        "weights": budget.model[name],
        "contexts": budget.pool[name] - scratch,
        "scratch": scratch,
        "margin": budget.margin,
    }
    sizes["needed"] = sum(sizes.values())
    sizes["available"] = min(plan.readings[name].free, budget.limits[name])
    return {"name": name, "layers": plan.layers.get(name, 0)} | {
        f"{key}_bytes": size for key, size in sizes.items()
    }


def text(found: Json) -> str:
    rows = (
        [each["name"], each["layers"], *(round(each[f"{key}_bytes"] / MIB) for key in _COLUMNS)]
        for each in found["devices"]
    )
    heading = printable(f"{found['model']} ({found['architecture']}), in MiB:")
    return "\n\n".join(
        [heading, table(["Device", "Layers", *_COLUMNS.values()], rows), _verdict(found)]
    )


def _verdict(found: Json) -> str:
    if not found["fits"]:
        ways = [f"  {each['flags']}  ({each['concurrency']} at once)" for each in found["remedies"]]
        if not ways:
            return "It does not fit. It needs more memory, or a smaller quant (-hf NAME:QUANT)."
        return "\n".join(["It does not fit. It would with any one of these lines:", *ways])
    count, reason = found["concurrency"], _LIMITS[found["binding_limit"]]
    if count < (found["concurrency_asked"] or 0):
        reason = f"not the {found['concurrency_asked']} asked for; -c makes each context smaller"
    pool = f"Warm contexts: {found['context_pool_size']} of {found['context_pool_n_ctx']} tokens."
    return f"It fits. Requests at once: {count} ({reason}).\n{pool}"
