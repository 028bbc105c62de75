"""The decoder that gives the log-probabilities of a prompt's own tokens."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from denoised.decoding.decoder import Decoder, Setup
from denoised.decoding.reply import NO_PREVIEW, Preview, TokenLogprobs
from denoised.decoding.sampling import finite
from denoised.decoding.scorer import Scorer
from denoised.decoding.task import GenerateTask, ScoreTask
from denoised.steps.arrays import Ints
from denoised.steps.sampling import SampleResult, SampleSpec
from denoised.steps.segment import Output, Segment, Steps


class LikelihoodDecoder:
    """Scores the prompt, and then runs the decoder of the reply, if one is wanted."""

    def __init__(
        self,
        task: ScoreTask[Any],
        setup: Setup,
        scorer: Scorer,
        new_decoder: Callable[[GenerateTask[Any], Setup], Decoder],
    ) -> None:
        self.reply = task.new_reply()
        self._task = task
        self._setup = setup
        self._scorer = scorer
        self._new_decoder = new_decoder

    def steps(self) -> Steps:
        task = self._task
        yield from self._score_prompt()
        stored = len(self._scorer.stored)
        if task.continuation:
            decoder = self._new_decoder(task.continuation, replace(self._setup, prefilled=stored))
            decoder.reply.scores = self.reply.scores
            self.reply = decoder.reply
            yield from decoder.steps()
            return
        if task.cache_owner is not None:
            yield from task.prefill(task.cacheable.tokens, stored)
        self.reply.finish = "length"

    def preview(self) -> Preview:
        return NO_PREVIEW

    def _score_prompt(self) -> Steps:
        task = self._task
        position = task.first
        while position < len(task.prompt):
            result = yield from score(self._scorer, task.prompt.tokens, position, task.alternatives)
            for row, confidence in enumerate(result.confidence):
                logprobs = TokenLogprobs.of(result, row, confidence, task.alternatives)
                self.reply.scores.append(replace(logprobs, rank=int(result.rank[row]) + 1))
            position += len(result.confidence)


def score(
    scorer: Scorer, tokens: Ints, first: int, alternatives: int = 0
) -> Generator[Segment, Output, SampleResult]:
    """Scores the token at `first`, and as many after it as the same step can."""
    *chunks, step = scorer.score(tokens, first)
    for chunk in chunks:  # noqa: UP028 (a list cannot be sent the outputs)
        yield chunk
    given = tokens[first : first + len(step.outputs)]
    spec = SampleSpec(confidence=True, candidates=alternatives, given=given)
    output = yield replace(step, sampling=spec)
    return finite(output.samples)
