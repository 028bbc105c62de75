"""Picks a token for each masked position, and ranks the picks by how sure they are."""

from dataclasses import dataclass

import numpy as np

from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.sampling import COLDEST, filtered, finite, most_candidates, uniforms
from denoised.steps.arrays import Flags, Floats
from denoised.steps.sampling import Adjustment, SampleResult, SampleSpec


@dataclass(frozen=True)
class Picks:
    result: SampleResult  # after any filter, but for its confidences
    rank: Floats  # the highest is committed first

    def to_commit(self, parameters: MaskedParameters, least: int, *, with_first: bool) -> Flags:
        """Chooses the picks that are sure enough, and at least `least` of them."""
        confidence = self.result.confidence
        rank = self.rank
        chosen: Flags = confidence >= (parameters.confidence_threshold or np.inf)
        if parameters.confidence_factor:
            chosen |= _within_factor(confidence, parameters.confidence_factor)
        if with_first:
            chosen[0] = True
            rank = np.concatenate([[np.inf], rank[1:]])
        if chosen.sum() < least:
            chosen[np.argsort(-rank, kind="stable")[:least]] = True
        return chosen


class Picker:
    """Says how a step is to sample its rows, and then filters and ranks what the step gives."""

    def __init__(
        self,
        parameters: MaskedParameters,
        rng: np.random.Generator,
        *,
        rows: int,
        adjustment: Adjustment | None,
        alternatives: int,
    ) -> None:
        self._parameters = parameters
        self._rng = rng
        is_greedy = parameters.temperature < COLDEST
        self._draws = None if is_greedy else uniforms(rng, rows)
        candidates = most_candidates(parameters)
        if is_greedy and parameters.ranking in ("confidence", "origin"):
            candidates = 0  # a filter changes neither the best token nor its untempered confidence
        self._is_filtered = candidates > 0
        if parameters.ranking == "topk_margin":
            candidates = max(candidates, 2)
        self.spec = SampleSpec(
            temperature=1.0 if is_greedy else parameters.temperature,
            uniforms=None if self._is_filtered else self._draws,
            adjustment=adjustment,
            confidence=True,
            entropy=parameters.ranking == "entropy" and not self._is_filtered,
            candidates=max(candidates, alternatives),
        )

    def pick(self, samples: SampleResult) -> Picks:
        result = finite(samples)
        if self._is_filtered:
            result = filtered(result, self._parameters, self._draws)
        return Picks(result, self._rank(result))

    def _rank(self, result: SampleResult) -> Floats:
        match self._parameters.ranking:
            case "confidence":
                return result.confidence
            case "origin":
                return uniforms(self._rng, len(result.drawn))
            case "maskgit_plus":
                return result.probability
            case "topk_margin":
                return result.candidate_probability[:, 0] - result.candidate_probability[:, 1]
            case "entropy":
                return -result.entropy


def _within_factor(confidence: Floats, factor: float) -> Flags:
    """Chooses the n surest picks, while the least sure of them has 1 - factor / (n + 1) or more."""
    order = np.argsort(-confidence, kind="stable")
    is_sure_enough = confidence[order] >= 1 - factor / np.arange(2, len(order) + 2)
    chosen = np.empty(len(order), np.bool_)
    chosen[order] = np.logical_and.accumulate(is_sure_enough)
    return chosen
