"""A token for each masked slot, and how good a bet each one is."""

from dataclasses import dataclass

import numpy as np

from denoised.decoding.masked.parameters import MaskedParams
from denoised.decoding.sampling import COLDEST, filtered, finite, most_candidates, uniforms
from denoised.steps.arrays import Floats
from denoised.steps.sampling import Adjustment, SampleResult, SampleSpec


@dataclass(frozen=True)
class Picks:
    result: SampleResult  # after any filter, but for its confidences
    rank: Floats  # the highest is committed first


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
        greedy = params.temperature < COLDEST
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
            result = filtered(result, self._params, self._draws)
        return Picks(result, _rank(result, self._params, self._rng))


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
