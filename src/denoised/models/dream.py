"""Dream: a Qwen2 body that attends both ways."""

from denoised.decoding.task import MaskedSampler
from denoised.models.family import Family

FAMILY = Family(
    architecture="dream",
    sampler=MaskedSampler(temperature=0.2, top_p=0.95, ranking="entropy", schedule="dream"),
    mask_token=151666,
)
