"""The options that only `denoised plan` has."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from denoised.settings.option import LISTED, Also, Options

_SHIFTS = {"m": 20, "g": 30, "t": 40}


def _size(text: Any) -> int:
    if found := re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([mgt])(?:i?b)?", text.strip().lower()):
        return int(float(found[1]) * (1 << _SHIFTS[found[2]]))
    raise ValueError("Give a size like 24G or 8192M")


Size = Annotated[int, BeforeValidator(_size), Field(gt=0)]


class PlanOptions(Options):
    """The plan"""

    gpu_memory: Annotated[list[Size], Also(metavar="SIZE,..."), LISTED, Field(max_length=15)] = (
        Field(default_factory=list)
    )
    """Plan for GPUs of these sizes, such as 24G, instead of this machine's."""
    host_memory: Annotated[Size | None, Also(metavar="SIZE")] = None
    """Plan for this much free memory on the host."""
    print_json: Annotated[bool, Also("--json", only=True)] = False
    """Print JSON."""
