"""What a request changes in the logits of a step."""

import numpy as np

from denoised.decoding.task import Task
from denoised.steps import NEVER, Adjustment, Ints


def adjustment(task: Task, written: Ints) -> Adjustment | None:
    """`written` is what the reply holds for good so far, wherever it stands."""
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
