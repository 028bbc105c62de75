"""Options that the engine's process reads."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from denoised.settings.option import LISTED, Also, Options


def _on_or_off(value: Any) -> Any:
    word = str(value).lower()
    if word in ("true", "1", "enabled"):
        return "on"
    if word in ("false", "0", "disabled"):
        return "off"
    return value


class RuntimeOptions(Options):
    """Devices"""

    backend: Literal["auto", "graph", "llama"] = "auto"
    """What runs the model. `graph` is denoised's own, faster implementation on ggml. `llama` is
    llama.cpp's, and runs masked models only. `auto` uses `graph` if it supports the file."""
    n_gpu_layers: Annotated[
        Annotated[int, Field(ge=-1)] | Literal["auto", "all"],
        Also(flags="-ngl --gpu-layers", metavar="N|auto|all"),
    ] = "auto"
    """The number of layers to offload to GPUs. The output layer counts as one. `auto` offloads all
    that fits, and leaves experts in host memory before it leaves whole layers."""
    device: Annotated[list[str], Also(flags="-dev", metavar="A,B"), LISTED] = Field(
        default_factory=list
    )
    """The GPUs to use, by the names that `--list-devices` prints, or `none` for the CPU only. The
    default is all GPUs."""
    require_gpu: bool = False
    """Refuse to start without a GPU, rather than run a hundred times slower."""
    list_devices: bool = False
    """Print the devices, and exit."""
    split_mode: Annotated[Literal["none", "layer"], Also(flags="-sm")] = "layer"
    """`layer` splits the model's layers across the GPUs. `none` uses only `--main-gpu`."""
    main_gpu: Annotated[int, Also(flags="-mg"), Field(ge=0)] = 0
    """The index of the one GPU that `--split-mode none` uses."""
    tensor_split: Annotated[
        list[Annotated[float, Field(ge=0)]],
        Also(flags="-ts", metavar="X,Y"),
        LISTED,
    ] = Field(default_factory=list)
    """The proportion of the layers to put on each GPU, such as `3,1`. By default they are split in
    proportion to each GPU's free memory."""
    rpc: Annotated[list[str], Also(metavar="HOST:PORT,..."), LISTED] = Field(default_factory=list)
    """Use these `ggml-rpc-server` instances as GPUs. This needs a build with ggml's RPC back
    end."""
    cpu_moe: Annotated[bool, Also(flags="-cmoe")] = False
    """Keep all mixture-of-experts (MoE) expert weights in host memory."""
    n_cpu_moe: Annotated[int | None, Also(flags="-ncmoe"), Field(ge=0)] = None
    """Keep the MoE expert weights of the first N layers in host memory. By default `-ngl auto`
    chooses N, and with any other `-ngl` it is 0."""
    op_offload: bool | None = None
    """For each batch of 32 tokens or more, upload the weights that are in host memory and compute
    with them on the GPU. When off, the CPU computes with those weights. By default they are
    uploaded, unless they are all experts and a short measurement finds the CPU faster."""
    threads: Annotated[int, Also(flags="-t"), Field(ge=-1, le=1024)] = 0
    """The most CPU threads to compute with. Fewer are used while other programs keep cores busy. 0
    uses one per performance core, within the cgroup's CPU quota."""
    flash_attn: Annotated[
        Literal["on", "off", "auto"],
        Also(flags="-fa"),
        BeforeValidator(_on_or_off),
    ] = "auto"
    """Whether to use flash attention. `auto` uses it on devices that support it. On a CPU, `off`
    also turns off denoised's own attention."""
    cpu_kernels: Literal["auto", "avx512", "avx2", "ggml"] = "auto"
    """Which CPU kernels compute attention and multiply the weights. `auto` picks the fastest of
    denoised's own kernels that this processor supports. `ggml` uses only ggml's kernels."""
    repack: Annotated[bool | None, Also(off="-nr")] = None
    """Repack the weights in host memory into the layout that the CPU multiplies fastest. By default
    this is done wherever it is faster. When off, they are read from the memory-mapped file, are not
    pinned, and quantised ones are multiplied by ggml's kernels."""
    load_timeout: Annotated[float, Field(gt=0)] = 600
    """Seconds that loading may go without progress before the engine process counts as hung.
    Reading from disk and allocating memory count as progress, so a large model does not need a
    longer timeout."""
    step_timeout: Annotated[float, Field(gt=0)] = 600
    """Seconds that one decoding step may take before the engine process counts as hung, and is
    restarted."""
