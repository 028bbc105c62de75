"""Options that the engine's process reads."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from denoised.settings.option import LISTED, Also, Options


def _on_or_off(value: Any) -> Any:
    words = dict.fromkeys(("true", "1", "enabled"), "on")
    words |= dict.fromkeys(("false", "0", "disabled"), "off")
    return words.get(str(value).lower(), value)


class RuntimeOptions(Options):
    """Devices"""

    backend: Literal["auto", "graph", "llama"] = "auto"
    """`graph` is ours and fast; `llama` is llama.cpp's own, for masked models only."""
    n_gpu_layers: Annotated[
        Annotated[int, Field(ge=-1)] | Literal["auto", "all"],
        Also("-ngl --gpu-layers", env="LLAMA_ARG_N_GPU_LAYERS", metavar="N|auto|all"),
    ] = 99
    """How many layers go to GPUs; the head counts as one. `auto` is as many as the budget holds."""
    device: Annotated[list[str], Also("-dev", env="LLAMA_ARG_DEVICE", metavar="A,B"), LISTED] = (
        Field(default_factory=list)
    )
    """The GPUs to use, by name, or `none`. Unset is all."""
    require_gpu: bool = False
    """Refuse to start without a GPU, rather than run a hundred times slower."""
    list_devices: bool = False
    """Print the devices, and exit."""
    split_mode: Annotated[Literal["none", "layer"], Also("-sm", env="LLAMA_ARG_SPLIT_MODE")] = (
        "layer"
    )
    """Share the layers among the GPUs, or with `none` use only `--main-gpu`."""
    main_gpu: Annotated[int, Also("-mg", env="LLAMA_ARG_MAIN_GPU"), Field(ge=0)] = 0
    """The index of the one GPU that `--split-mode none` uses."""
    tensor_split: Annotated[
        list[Annotated[float, Field(ge=0)]],
        Also("-ts", env="LLAMA_ARG_TENSOR_SPLIT", metavar="X,Y"),
        LISTED,
    ] = Field(default_factory=list)
    """Each GPU's share of the layers. Unset goes by their free memory."""
    rpc: Annotated[list[str], Also(env="LLAMA_ARG_RPC", metavar="HOST:PORT,..."), LISTED] = Field(
        default_factory=list
    )
    """`ggml-rpc-server`s to use as GPUs, in a build that has ggml's RPC back end."""
    cpu_moe: Annotated[bool, Also("-cmoe")] = False
    """Keep all experts in host memory, for a GPU that cannot hold the whole model."""
    n_cpu_moe: Annotated[int, Also("-ncmoe"), Field(ge=0)] = 0
    """Keep the experts of this many first layers in host memory."""
    op_offload: bool = True
    """Upload the weights that are in host memory for each step of 32 rows or more, so that the GPU
    computes with them. Off computes with them on the CPU."""
    threads: Annotated[int, Also("-t", env="LLAMA_ARG_THREADS"), Field(ge=-1, le=1024)] = 0
    """The most threads that compute on the CPU. Fewer run while other programs keep cores busy.
    0 is one for each performance core, within the cgroup's quota."""
    flash_attn: Annotated[
        Literal["on", "off", "auto"],
        Also("-fa", env="LLAMA_ARG_FLASH_ATTN"),
        BeforeValidator(_on_or_off),
    ] = "auto"
    """Flash attention. `auto` uses it where the device has it."""
    cpu_kernels: Literal["auto", "avx512", "avx2", "ggml"] = "auto"
    """The CPU's kernels for quantised weights. `auto` is the fastest of ours that the processor
    has, and `ggml` turns ours off."""
    repack: Annotated[bool | None, Also(off="-nr")] = None
    """Copy weights in host memory into the layout that the CPU multiplies fastest. Unset does so
    where that is faster. Off serves them from the mapped file, unpinned, with ggml's kernels."""
    load_timeout: Annotated[float, Field(gt=0)] = 600
    """Seconds that a loading engine may go without progress before it counts as hung. Reading from
    a disk and taking memory are progress, so a large model needs no more."""
    step_timeout: Annotated[float, Field(gt=0)] = 600
    """Seconds that one step may take before the engine counts as hung, and is restarted."""
