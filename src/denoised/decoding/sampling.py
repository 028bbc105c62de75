"""What every method needs around the sampling of a step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from denoised.decoding.parameters import SamplingParameters
from denoised.decoding.task import GenerateTask
from denoised.errors import GenerationFailed
from denoised.steps.arrays import Floats, Ints
from denoised.steps.sampling import NEVER, Adjustment, SampleResult, draw, entropy_of

# Filters choose among the likeliest tokens, so that whole rows never leave the device.
CANDIDATES = 256
MOST_CANDIDATES = 1024
COLDEST = 1e-4  # below this, dividing by the temperature could overflow
HOST_COPIES = 8  # of a chunk of logits, while NumPy samples it
CANDIDATE_BYTES = 64  # its token and probabilities, with the copies that a filter makes


def most_candidates(parameters: SamplingParameters) -> int:
    """Returns how many tokens the filters choose among, or 0 if there is no filter."""
    has_filter = parameters.top_p < 1 or parameters.top_k > 0 or parameters.min_p > 0
    return min(parameters.top_k or CANDIDATES, MOST_CANDIDATES) if has_filter else 0


def filtered(
    result: SampleResult, parameters: SamplingParameters, draws: Floats | None
) -> SampleResult:
    """Returns the same numbers for the distribution that top-p, top-k and min-p leave."""
    probability = result.candidate_probability
    keep = probability.cumsum(axis=1) - probability <= parameters.top_p
    keep[:, parameters.top_k or MOST_CANDIDATES :] = False
    keep &= probability >= parameters.min_p * probability[:, :1]
    keep[:, 0] = True
    probability = np.where(keep, probability, np.float32(0))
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
    task: GenerateTask[Any], written: Ints, positions: Ints, banned: Sequence[int] | None = None
) -> Adjustment | None:
    """Returns the penalties and biases for a step. `written` are the committed tokens.

    `positions` are the places in the reply that the rows predict, in rising order. Unless `banned`
    is given, the mask is banned: a mask that won a position would keep its block open.
    """
    traits = task.traits
    early_rows = int((positions < task.min_tokens).sum())
    ends = list(traits.end_tokens) if early_rows else []
    if early_rows and traits.pad_token is not None:
        ends.append(traits.pad_token)  # or a model that may not end would write padding
    if banned is None:
        banned = [traits.mask_token] if traits.mask_token >= 0 else []
    bias = dict.fromkeys(ends, 0.0) | task.penalties.bias
    for token, penalty in _count_penalties(task, written).items():
        bias[token] = bias.get(token, 0.0) - penalty
    bias |= dict.fromkeys(banned, NEVER)
    repeated = _repeated(task, written)
    if not bias and not len(repeated):
        return None
    tokens = np.union1d(np.array(list(bias), np.int32), repeated).astype(np.int32)
    repetition = np.where(np.isin(tokens, repeated), task.penalties.repetition, 1)
    return Adjustment(
        tokens=tokens,
        bias=np.array([bias.get(token, 0.0) for token in tokens.tolist()], np.float32),
        repetition=repetition.astype(np.float32),
        ends=ends,
        early_rows=early_rows,
    )


def _count_penalties(task: GenerateTask[Any], written: Ints) -> dict[int, float]:
    """Returns the presence and frequency penalties of the tokens in the reply."""
    penalties = task.penalties
    if not (penalties.presence or penalties.frequency):
        return {}
    counted = _last(written[~np.isin(written, _spared(task))], penalties.last_n)
    tokens, counts = np.unique(counted, return_counts=True)
    return {
        token: penalties.presence + penalties.frequency * count
        for token, count in zip(tokens.tolist(), counts.tolist(), strict=True)
    }


def _repeated(task: GenerateTask[Any], written: Ints) -> Ints:
    """Returns the tokens that the repetition penalty applies to."""
    if task.penalties.repetition == 1:
        return written[:0]
    known = np.concatenate([task.prompt.tokens, written[written != task.traits.mask_token]])
    return np.setdiff1d(_last(known, task.penalties.last_n), _spared(task))


def _spared(task: GenerateTask[Any]) -> list[int]:
    # A reply is padded with end tokens, and must not be punished for wanting to end.
    return [task.traits.mask_token, *task.traits.end_tokens]


def _last(tokens: Ints, count: int | None) -> Ints:
    return tokens if count is None else tokens[max(len(tokens) - count, 0) :]
