"""The decoder that gives the probabilities of a decision's options."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from denoised.decoding.forms import Form, Line
from denoised.decoding.likelihoods import score
from denoised.decoding.reply import NO_PREVIEW, OptionScores, Preview
from denoised.decoding.sampling import finite
from denoised.decoding.scorer import BLANK, Cloze, Scorer
from denoised.decoding.task import DecideTask
from denoised.steps.arrays import Floats, Ints, every_row
from denoised.steps.sampling import HOST_CHUNK, SampleSpec, sample
from denoised.steps.segment import Output, Segment, Steps

Spelling = tuple[int, ...]

# A spelling gets no step if it starts this many nats below another spelling's whole score.
_NEGLIGIBLE = 7
_LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class _Prediction:
    """What a step predicted for a line's blank."""

    line: Line
    logprobs: dict[int, float]  # of the tokens with which its options can start
    best: int

    @classmethod
    def of(cls, logits: Floats, line: Line) -> "_Prediction":
        result = finite(sample(logits[None], SampleSpec()))
        log_total = float(logits.max()) - float(np.log(result.probability[0]))
        firsts = {spelling[0] for option in line.spellings for spelling in option}
        logprobs = {token: float(logits[token]) - log_total for token in firsts}
        return cls(line, logprobs, result.best[0])


class DecisionDecoder:
    """Reads the probability of each option's label, from each line's blank on."""

    def __init__(self, task: DecideTask[Any], scorer: Scorer) -> None:
        self.reply = task.new_reply()
        self._task = task
        self._scorer = scorer

    def steps(self) -> Steps:
        for form in self._task.forms:
            yield from self._read(form)
        self.reply.finish = "stop"

    def preview(self) -> Preview:
        return NO_PREVIEW

    def _read(self, form: Form) -> Steps:
        """Lines that one step cannot reach get another, which sees the answers so far."""
        known = np.concatenate([self._task.prompt.tokens, form.rest])
        reply_start = len(known)
        lines = form.lines
        while lines:
            unanswered = [token for line in lines for token in (*line.lead, BLANK)]
            cloze = Cloze(_joined(known, [*unanswered, form.end]), reply_start, form.padding)
            predictions = yield from self._predict(cloze, lines)
            lines = lines[len(predictions) :]
            for prediction in predictions:
                known = _joined(known, prediction.line.lead)
                scores = yield from self._scores(prediction, known)
                self.reply.scores.append(scores)
                chosen = int(np.argmax(scores.probabilities))
                known = _joined(known, prediction.line.spellings[chosen][0])

    def _predict(
        self, cloze: Cloze, lines: list[Line]
    ) -> Generator[Segment, Output, list[_Prediction]]:
        """Predicts the blanks of as many of the first lines as one step can."""
        for segment in self._scorer.fill(cloze):
            output = yield segment
        rows = every_row(len(segment.outputs))
        predictions: list[_Prediction] = []
        for start in range(0, len(rows), HOST_CHUNK):
            for logits in output.logits(rows[start : start + HOST_CHUNK]):
                predictions.append(_Prediction.of(logits, lines[len(predictions)]))
        return predictions

    def _scores(
        self, prediction: _Prediction, before: Ints
    ) -> Generator[Segment, Output, OptionScores]:
        """`before` is the whole sequence up to the blank."""
        logprobs: dict[Spelling, float] = {}
        for option in prediction.line.spellings:
            best = -np.inf
            for spelling in sorted(option, key=lambda tokens: -prediction.logprobs[tokens[0]]):
                logprob = prediction.logprobs[spelling[0]]
                if len(spelling) > 1 and logprob < best - _NEGLIGIBLE:
                    continue
                logprob += yield from self._logprob_of_rest(before, spelling)
                logprobs[tuple(spelling)] = logprob
                best = max(best, logprob)
        return _option_scores(prediction, _exclusive(logprobs))

    def _logprob_of_rest(
        self, before: Ints, spelling: list[int]
    ) -> Generator[Segment, Output, float]:
        """Scores a spelling's tokens after its first."""
        tokens = _joined(before, spelling)
        position = len(before) + 1
        logprob = 0.0
        while position < len(tokens):
            result = yield from score(self._scorer, tokens, position)
            logprob += float(np.log(np.maximum(result.confidence, _LEAST_PROBABILITY)).sum())
            position += len(result.confidence)
        return logprob


def _joined(tokens: Ints, more: list[int]) -> Ints:
    return np.append(tokens, np.array(more, np.int32))


def _exclusive(logprobs: dict[Spelling, float]) -> dict[Spelling, float]:
    """Takes from "red" the probability that it goes on as "red wine"."""
    own: dict[Spelling, float] = {}
    for spelling in sorted(logprobs, key=len, reverse=True):
        longer = [logprob for other, logprob in own.items() if other[: len(spelling)] == spelling]
        share_left = 1 - np.exp(np.array(longer) - logprobs[spelling]).sum()
        own[spelling] = logprobs[spelling] + float(np.log(max(share_left, _LEAST_PROBABILITY)))
    return own


def _option_scores(prediction: _Prediction, logprobs: dict[Spelling, float]) -> OptionScores:
    options = []
    for option in prediction.line.spellings:
        spellings = [logprobs.get(tuple(spelling), -np.inf) for spelling in option]
        options.append(np.logaddexp.reduce(spellings))
    total = np.logaddexp.reduce(options)
    return OptionScores(
        probabilities=np.exp(np.array(options) - total).tolist(),
        label_mass=min(float(np.exp(total)), 1.0),
        best_is_label=prediction.best in prediction.logprobs,
    )
