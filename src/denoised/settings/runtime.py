"""Options that the engine's process reads."""

from typing import Annotated, Literal

from pydantic import Field

from denoised.settings.option import Also, Options


class RuntimeOptions(Options):
    """Devices"""

    backend: Literal["auto", "graph", "llama"] = "auto"
    """`graph` is ours and fast; `llama` is llama.cpp's own, for masked models only."""
    n_gpu_layers: Annotated[int, Also("-ngl --gpu-layers"), Field(ge=0)] = 999
    """How many layers go to the GPU. The head counts as one."""
    cpu_moe: Annotated[bool, Also("-cmoe")] = False
    """Keep all experts in host memory, for a GPU that cannot hold the whole model."""
    n_cpu_moe: Annotated[int, Also("-ncmoe"), Field(ge=0)] = 0
    """Keep the experts of this many first layers in host memory."""
    threads: Annotated[int, Also("-t"), Field(ge=0, le=1024)] = 0
    """Threads that compute on the CPU. 0 is one for each usable core."""
    flash_attn: Annotated[Literal["on", "off", "auto"], Also("-fa")] = "auto"
    """Flash attention. `auto` uses it where the device has it."""
    repack: bool = True
    """Copy weights into the layout that the CPU multiplies fastest, where it has one."""
