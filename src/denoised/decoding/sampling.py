"""What every method needs around the sampling of a step."""

import numpy as np

from denoised.errors import GenerationFailed
from denoised.steps import Floats, SampleResult


def uniforms(rng: np.random.Generator, count: int) -> Floats:
    # Never 0, which would draw a token that has no probability.
    return np.maximum(rng.random(count, np.float32), np.float32(1e-7))


def finite(result: SampleResult) -> SampleResult:
    if not np.isfinite(result.probability).all():
        raise GenerationFailed(
            "the model produced logits that are not finite; its file may be damaged"
        )
    return result
