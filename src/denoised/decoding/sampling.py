"""What every method needs around the sampling of a step."""

import numpy as np

from denoised.decoding.task import Task
from denoised.errors import GenerationFailed
from denoised.steps import NEVER, Adjustment, Floats, Ints, SampleResult


def uniforms(rng: np.random.Generator, count: int) -> Floats:
    # Never 0, which would draw a token that has no probability.
    return np.maximum(rng.random(count, np.float32), np.float32(1e-7))


def finite(result: SampleResult) -> SampleResult:
    if not np.isfinite(result.probability).all():
        raise GenerationFailed(
            "the model produced logits that are not finite; its file may be damaged"
        )
    return result


def adjustment(task: Task, written: Ints) -> Adjustment | None:
    """Returns the penalties and biases for a step. `written` are the committed tokens."""
    penalties, mask = task.penalties, task.traits.mask_token
    bias = dict(penalties.bias)
    # A reply is padded with end tokens, and must not be punished for wanting to end.
    spared = [mask, *task.traits.end_tokens]
    if penalties.presence or penalties.frequency:
        tokens, counts = np.unique(written[~np.isin(written, spared)], return_counts=True)
        for token, count in zip(tokens.tolist(), counts.tolist(), strict=True):
            bias[token] = bias.get(token, 0.0) - penalties.presence - penalties.frequency * count
    if mask >= 0:
        bias[mask] = NEVER  # a mask that won a slot would keep its block open
    repeated = np.empty(0, np.int32)
    if penalties.repetition != 1:
        repeated = np.setdiff1d(np.concatenate([task.prompt, written]), spared)
    tokens = np.union1d(np.array(list(bias), np.int32), repeated).astype(np.int32)
    if not len(tokens):
        return None
    return Adjustment(
        tokens,
        np.array([bias.get(token, 0.0) for token in tokens.tolist()], np.float32),
        np.where(np.isin(tokens, repeated), penalties.repetition, 1).astype(np.float32),
    )
