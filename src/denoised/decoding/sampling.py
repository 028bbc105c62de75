"""What every method needs around the sampling of a step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from denoised.decoding.task import Task
from denoised.errors import GenerationFailed
from denoised.steps.arrays import Floats, Ints
from denoised.steps.sampling import NEVER, Adjustment, SampleResult, draw, entropy_of

# Filters choose among the likeliest tokens, so that whole rows never leave the device.
CANDIDATES, MOST_CANDIDATES = 256, 1024
COLDEST = 1e-4  # below this, dividing by the temperature could overflow
HOST_COPIES = 8  # of a chunk of logits, while NumPy samples it
CANDIDATE_BYTES = 64  # its token and probabilities, with the copies that a filter makes


class Filters(Protocol):
    @property
    def top_p(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def min_p(self) -> float: ...


def most_candidates(params: Filters) -> int:
    """Returns how many tokens the filters choose among, or 0 if there is no filter."""
    filters = params.top_p < 1 or params.top_k > 0 or params.min_p > 0
    return min(params.top_k or CANDIDATES, MOST_CANDIDATES) if filters else 0


def filtered(result: SampleResult, params: Filters, draws: Floats | None) -> SampleResult:
    """The same numbers for the distribution that top-p, top-k and min-p leave."""
    probability = result.candidate_probability
    keep = probability.cumsum(axis=1) - probability <= params.top_p
    keep[:, params.top_k or MOST_CANDIDATES :] = False
    keep &= probability >= params.min_p * probability[:, :1]
    keep[:, 0] = True
    probability = probability * keep
    probability /= probability.sum(axis=1, keepdims=True)
    rows = np.arange(len(probability))
    chosen = np.zeros_like(rows) if draws is None else draw(probability, draws)
    return replace(
        result,
        drawn=result.candidates[rows, chosen],
        confidence=result.candidate_confidence[rows, chosen],
        probability=probability[rows, chosen],
        entropy=entropy_of(probability),
        candidate_probability=probability,
    )


def uniforms(rng: np.random.Generator, count: int) -> Floats:
    # Never 0, which would draw a token that has no probability.
    return np.maximum(rng.random(count, np.float32), np.float32(1e-7))


def finite(result: SampleResult) -> SampleResult:
    if not np.isfinite(result.probability).all():
        raise GenerationFailed(
            "the model produced logits that are not finite; its file may be damaged"
        )
    return result


def adjustment(
    task: Task, written: Ints, slots: Ints, banned: Sequence[int] | None = None
) -> Adjustment | None:
    """Returns the penalties and biases for a step. `written` are the committed tokens.

    `slots` are the places in the reply that the rows predict, in rising order. Unless `banned` is
    given, it bans the mask: one that won a slot would keep its block open.
    """
    penalties, mask = task.penalties, task.traits.mask_token
    early_rows = int((slots < task.min_tokens).sum())
    # A model that may not end would otherwise write the padding that follows an end.
    pad = [] if task.traits.pad_token is None else [task.traits.pad_token]
    ends = [*task.traits.end_tokens, *pad] if early_rows else []
    bias = dict.fromkeys(ends, 0.0) | penalties.bias
    # A reply is padded with end tokens, and must not be punished for wanting to end.
    spared = [mask, *task.traits.end_tokens]
    if penalties.presence or penalties.frequency:
        counted = _last(written[~np.isin(written, spared)], penalties.last_n)
        tokens, counts = np.unique(counted, return_counts=True)
        for token, count in zip(tokens.tolist(), counts.tolist(), strict=True):
            bias[token] = bias.get(token, 0.0) - penalties.presence - penalties.frequency * count
    bias |= dict.fromkeys([mask] * (mask >= 0) if banned is None else banned, NEVER)
    if not bias and penalties.repetition == 1:
        return None
    repeated = np.empty(0, np.int32)
    if penalties.repetition != 1:
        known = np.concatenate([task.prompt, written[written != mask]])
        repeated = np.setdiff1d(_last(known, penalties.last_n), spared)
    tokens = np.union1d(np.array(list(bias), np.int32), repeated).astype(np.int32)
    if not len(tokens):
        return None
    return Adjustment(
        tokens=tokens,
        bias=np.array([bias.get(token, 0.0) for token in tokens.tolist()], np.float32),
        repetition=np.where(np.isin(tokens, repeated), penalties.repetition, 1).astype(np.float32),
        ends=ends,
        early_rows=early_rows,
    )


def _last(tokens: Ints, count: int) -> Ints:
    return tokens if count < 0 else tokens[max(len(tokens) - count, 0) :]
