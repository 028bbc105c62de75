"""A token for each masked slot, and how good a bet each one is."""

from dataclasses import dataclass, replace

import numpy as np

from denoised.decoding.masked.params import MaskedParams
from denoised.decoding.sampling import finite, uniforms
from denoised.steps import Adjustment, Floats, SampleResult, SampleSpec, draw, entropy_of

# Filters choose among the likeliest tokens, so that whole rows never leave the device.
CANDIDATES, MOST_CANDIDATES = 256, 1024
_COLDEST = 1e-4  # below this, dividing by the temperature could overflow


@dataclass(frozen=True)
class Picks:
    result: SampleResult  # after any filter, but for its confidences
    rank: Floats  # the highest is committed first


def most_candidates(params: MaskedParams) -> int:
    """Returns how many tokens the filters choose among, or 0 if there is no filter."""
    filters = params.top_p < 1 or params.top_k > 0 or params.min_p > 0
    return min(params.top_k or CANDIDATES, MOST_CANDIDATES) if filters else 0


class Picker:
    """Says how a step is to sample its rows, and then filters and ranks what it gives."""

    def __init__(
        self,
        rows: int,
        params: MaskedParams,
        adjustment: Adjustment | None,
        alternatives: int,
        rng: np.random.Generator,
    ) -> None:
        greedy = params.temperature < _COLDEST
        self._params, self._rng = params, rng
        self._draws = None if greedy else uniforms(rng, rows)
        # A filter changes neither the best token nor its untempered confidence.
        needless = greedy and params.ranking in ("confidence", "origin")
        wanted = 0 if needless else most_candidates(params)
        self._filtered = wanted > 0
        self.spec = SampleSpec(
            temperature=1.0 if greedy else params.temperature,
            uniforms=None if self._filtered else self._draws,
            adjustment=adjustment,
            confidence=True,
            entropy=params.ranking == "entropy" and not self._filtered,
            candidates=max(wanted, alternatives, 2 if params.ranking == "topk_margin" else 0),
        )

    def pick(self, samples: SampleResult) -> Picks:
        result = finite(samples)
        if self._filtered:
            result = _filter(result, self._params, self._draws)
        return Picks(result, _rank(result, self._params, self._rng))


def _filter(result: SampleResult, params: MaskedParams, draws: Floats | None) -> SampleResult:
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


def _rank(result: SampleResult, params: MaskedParams, rng: np.random.Generator) -> Floats:
    match params.ranking:
        case "confidence":
            return result.confidence
        case "origin":
            return uniforms(rng, len(result.drawn))
        case "maskgit_plus":
            return result.probability
        case "topk_margin":
            return result.candidate_probability[:, 0] - result.candidate_probability[:, 1]
        case "entropy":
            return -result.entropy
