"""Short names for the published diffusion models."""

from denoised.host.footprint import MIB

MASKED_STARTER = "smol-masked"  # it is built here, and is not on the hub
SHORT_NAMES = {
    "diffusiongemma": "unsloth/diffusiongemma-26B-A4B-it-GGUF:Q4_K_M",
    "llada-moe": "mradermacher/LLaDA-MoE-7B-A1B-Instruct-GGUF:Q4_K_M",
    "llada": "mradermacher/LLaDA-8B-Instruct-GGUF:Q4_K_M",
    "llada-1.5": "mradermacher/LLaDA-1.5-GGUF:Q4_K_M",
    "dream": "bartowski/Dream-org_Dream-v0-Instruct-7B-GGUF:Q4_K_M",
    "dream-coder": "mradermacher/Dream-Coder-v0-Instruct-7B-GGUF:Q4_K_M",
    "llada2": "wsbagnsv1/LLaDA2.0-mini-preview-GGUF:Q4_0",
    "nemotron": "IntellAgents/Nemotron-Labs-Diffusion-3B-GGUF:Q4_K_M",
    "nemotron-14b": "spiritbuun/Nemotron-Labs-Diffusion-14B-Q8_0-GGUF:Q8_0",
    "rnd1": "vikramkr/RND1-Base-0910-Q8_0-GGUF:Q8_0",
}
_GIB = 1024 * MIB


def resolve(name: str) -> tuple[str, str | None]:
    """Returns the repository and quantisation for `REPO[:QUANT]` or `SHORT[:QUANT]`."""
    repository, _, quant = name.partition(":")
    repository, _, default_quant = SHORT_NAMES.get(repository.lower(), repository).partition(":")
    return repository, quant or default_quant or None


def suggestion(gpu_bytes: int, host_bytes: int) -> str:
    """Tells a user of the starter which other models to try."""
    masked = f"To try the options of masked models on a small one, give -m {MASKED_STARTER}"
    return f"{_real_model(gpu_bytes, host_bytes)}. {masked}"


def _real_model(gpu_bytes: int, host_bytes: int) -> str:
    # What the card cannot hold stays in host memory.
    if gpu_bytes >= 7 * _GIB and gpu_bytes + host_bytes >= 28 * _GIB:
        return "This machine's GPU suits DiffusionGemma (-hf diffusiongemma, 16.8 GB)"
    if max(gpu_bytes, host_bytes) >= 7 * _GIB:
        return "This machine suits LLaDA-MoE (-hf llada-moe, 4.5 GB)"
    return "The smallest real model, LLaDA-MoE (-hf llada-moe), wants 8 GB of memory"
