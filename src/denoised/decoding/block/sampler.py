"""Says how the rows after a reply's end are sampled, and reads what a step gives for them."""

from collections.abc import Sequence

import numpy as np

from denoised.decoding.constrained import Matcher, allowed_only
from denoised.decoding.parameters import SamplingParameters
from denoised.decoding.reply import Reply, TokenLogprobs
from denoised.decoding.sampling import (
    COLDEST,
    adjustment,
    filtered,
    finite,
    most_candidates,
    uniforms,
)
from denoised.decoding.task import GenerateTask
from denoised.steps.arrays import Floats, Ints, every_row
from denoised.steps.sampling import Adjustment, SampleResult, SampleSpec, sample
from denoised.steps.segment import Output

_DRAWN_AT_ONCE = 256


class Sampler:
    def __init__(self, task: GenerateTask[SamplingParameters], reply: Reply) -> None:
        self._task = task
        self._reply = reply
        self.rng, self._position_rng = np.random.default_rng(task.seed).spawn(2)
        self._position_draws = np.empty(0, np.float32)
        self._is_greedy = task.parameters.temperature < COLDEST
        # The filters never change the best token.
        self._candidates = 0 if self._is_greedy else most_candidates(task.parameters)

    def draws_for_positions(self, count: int) -> Floats:
        """Returns the random numbers of the reply's next positions. A position keeps its number."""
        first = len(self._reply.tokens)
        while len(self._position_draws) < first + count:
            more = uniforms(self._position_rng, _DRAWN_AT_ONCE)
            self._position_draws = np.append(self._position_draws, more)
        return self._position_draws[first : first + count]

    def adjustment(self, ahead: Ints, banned: Sequence[int] | None) -> Adjustment | None:
        """`ahead` is how far past the reply's end each row's position lies."""
        tokens = self._reply.tokens
        written = np.array(tokens if self._task.penalties.follow_the_reply else [], np.int32)
        return adjustment(self._task, written, len(tokens) + ahead, banned)

    def spec(
        self, draws: Floats, *, banned: Sequence[int] | None = None, ahead: Ints | None = None
    ) -> SampleSpec:
        """Without `ahead`, the rows are for the reply's next positions."""
        if ahead is None:
            ahead = every_row(len(draws))
        return SampleSpec(
            temperature=1.0 if self._is_greedy else self._task.parameters.temperature,
            uniforms=None if self._is_greedy or self._candidates else draws,
            adjustment=self.adjustment(ahead, banned),
            confidence=True,
            candidates=max(self._candidates, self._task.top_logprobs or 0),
        )

    def picked(self, samples: SampleResult, draws: Floats) -> SampleResult:
        """Applies the filters to a step's samples."""
        result = finite(samples)
        return filtered(result, self._task.parameters, draws) if self._candidates else result

    def logprobs(self, result: SampleResult, row: int) -> TokenLogprobs | None:
        if self._task.top_logprobs is None:
            return None
        return TokenLogprobs.of(result, row, result.confidence[row], self._task.top_logprobs)

    def draw_allowed(self, output: Output, row: int, matcher: Matcher) -> tuple[int, TokenLogprobs]:
        """Draws a row's token again, among those that the grammar allows."""
        draws = uniforms(self.rng, 1)
        samples = sample(allowed_only(output, row, matcher), self.spec(draws))
        result = self.picked(samples, draws)
        alternatives = self._task.top_logprobs or 0
        return int(result.drawn[0]), TokenLogprobs.of(result, 0, result.confidence[0], alternatives)
