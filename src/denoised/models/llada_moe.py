"""LLaDA-MoE: experts, and norms on queries and keys."""

from denoised.decoding.task import MaskedSampler
from denoised.models.family import Family

FAMILY = Family(
    architecture="llada-moe",
    sampler=MaskedSampler(reference_block_length=32),
    mask_token=156895,
    end_markers=("<|endoftext|>", "<|role_end|>"),
)
