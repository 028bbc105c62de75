"""RND1: a Qwen3-MoE body that attends both ways. It is a base model."""

from denoised.decoding.task import MaskedSampler
from denoised.models.family import Family

FAMILY = Family(
    architecture="rnd1",
    sampler=MaskedSampler(temperature=0.1, ranking="entropy", diffusion_steps=256),
)
