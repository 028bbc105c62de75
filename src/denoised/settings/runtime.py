"""Options that the engine's process reads."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from denoised.settings.option import Also, Options


def _on_or_off(value: Any) -> Any:
    words = {
        "true": "on",
        "1": "on",
        "enabled": "on",
        "false": "off",
        "0": "off",
        "disabled": "off",
    }
    return words.get(str(value).lower(), value)


class RuntimeOptions(Options):
    """Devices"""

    backend: Literal["auto", "graph", "llama"] = "auto"
    """`graph` is ours and fast; `llama` is llama.cpp's own, for masked models only."""
    n_gpu_layers: Annotated[
        int, Also("-ngl --gpu-layers", env="LLAMA_ARG_N_GPU_LAYERS"), Field(ge=-1)
    ] = 99
    """How many layers go to the GPU. The head counts as one. -1 is all."""
    cpu_moe: Annotated[bool, Also("-cmoe")] = False
    """Keep all experts in host memory, for a GPU that cannot hold the whole model."""
    n_cpu_moe: Annotated[int, Also("-ncmoe"), Field(ge=0)] = 0
    """Keep the experts of this many first layers in host memory."""
    threads: Annotated[int, Also("-t", env="LLAMA_ARG_THREADS"), Field(ge=-1, le=1024)] = 0
    """Threads that compute on the CPU. 0 is one for each usable core."""
    flash_attn: Annotated[
        Literal["on", "off", "auto"],
        Also("-fa", env="LLAMA_ARG_FLASH_ATTN"),
        BeforeValidator(_on_or_off),
    ] = "auto"
    """Flash attention. `auto` uses it where the device has it."""
    repack: bool = True
    """Copy weights into the layout that the CPU multiplies fastest, where it has one."""
