"""Decoders that give probabilities: of a prompt's own tokens, and of a decision's options."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from denoised.decoding.forms import Form, Line
from denoised.decoding.method import Decoder, Setup, Steps, every_row
from denoised.decoding.predictor import BLANK, Cloze
from denoised.decoding.reply import Draft, OptionScores, Reply, TokenLogprobs
from denoised.decoding.sampling import finite
from denoised.decoding.task import Likelihood, Task
from denoised.steps import HOST_CHUNK, Floats, SampleSpec, sample


class LikelihoodDecoder:
    """Scores the prompt, and then runs the decoder of the reply, if one is wanted."""

    def __init__(
        self, task: Task, asked: Likelihood, setup: Setup, decoder: Callable[[Setup], Decoder]
    ) -> None:
        self.reply = Reply(task)
        self._task, self._asked, self._setup, self._new_decoder = task, asked, setup, decoder

    def steps(self) -> Steps:
        task, at, count = self._task, self._asked.first, self._asked.alternatives
        predictor = task.method.predictor(task, self._setup.prefilled)
        while at < len(task.prompt):
            *prefill, step = predictor.score(task.prompt, at)
            for segment in prefill:  # noqa: UP028 (a list cannot be sent the outputs)
                yield segment
            given = task.prompt[at : at + len(step.outputs)]
            spec = SampleSpec(confidence=True, candidates=count, given=given)
            result = finite((yield replace(step, sampling=spec)).samples)
            for row, confidence in enumerate(result.confidence):
                logprobs = TokenLogprobs.of(result, row, confidence, count)
                self.reply.scores.append(replace(logprobs, rank=int(result.rank[row]) + 1))
            at += len(given)
        if not task.max_tokens:
            self.reply.finish = "length"
            return
        decoder = self._new_decoder(replace(self._setup, prefilled=len(predictor.stored)))
        decoder.reply.scores, self.reply = self.reply.scores, decoder.reply
        yield from decoder.steps()

    def draft(self) -> Draft:
        return Draft([], [], [])


class DecisionDecoder:
    """Reads the probabilities of the labels in each line's slot."""

    def __init__(self, task: Task, setup: Setup) -> None:
        self.reply = Reply(task)
        self._task, self._predictor = task, task.method.predictor(task, setup.prefilled)

    def steps(self) -> Steps:
        for form in self._task.forms:
            yield from self._read(form)
        self.reply.finish = "stop"

    def draft(self) -> Draft:
        return Draft([], [], [])

    def _read(self, form: Form) -> Steps:
        """Lines that one step cannot reach get another, which sees the answers so far."""
        prompt = np.concatenate([self._task.prompt, form.rest])
        answered, lines = list[int](), list(form.lines)
        while lines:
            unanswered = [token for line in lines for token in (*line.lead, BLANK)]
            tokens = np.append(prompt, np.array([*answered, *unanswered, form.end], np.int32))
            for segment in self._predictor.fill(Cloze(tokens, len(prompt), form.padding)):
                output = yield segment
            rows = every_row(len(segment.outputs))
            for start in range(0, len(rows), HOST_CHUNK):
                for logits in output.logits(rows[start : start + HOST_CHUNK]):
                    scores = _option_scores(logits, line := lines.pop(0))
                    self.reply.scores.append(scores)
                    answered += line.lead + line.spellings[int(np.argmax(scores.probabilities))]


def _option_scores(logits: Floats, line: Line) -> OptionScores:
    whole = finite(sample(logits[None], SampleSpec()))
    options = np.array([np.logaddexp.reduce(logits[each].astype(float)) for each in line.labels])
    total = np.logaddexp.reduce(options)
    mass = float(np.exp(total - logits.max()) * whole.probability[0])
    is_label = any(whole.best[0] in each for each in line.labels)
    return OptionScores(np.exp(options - total).tolist(), min(mass, 1.0), is_label)
