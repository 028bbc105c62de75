"""Decoders that give probabilities: of a prompt's own tokens, and of a decision's options."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

import numpy as np

from denoised.decoding.forms import Form, Line
from denoised.decoding.method import Decoder, Setup, Steps, prefill
from denoised.decoding.reply import Draft, OptionScores, Reply, TokenLogprobs
from denoised.decoding.sampling import finite
from denoised.decoding.scorer import BLANK, Cloze, Predictor
from denoised.decoding.task import Likelihood, Task
from denoised.steps.arrays import Floats, Ints, every_row
from denoised.steps.sampling import HOST_CHUNK, SampleResult, SampleSpec, sample
from denoised.steps.segment import Output, Segment

Spelling = tuple[int, ...]

# A way to write an option gets no step if it starts this many nats below another way's whole score.
_NEGLIGIBLE = 7
_LEAST_CHANCE = 1e-30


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
            result = yield from _score(predictor, task.prompt, at, count)
            for row, confidence in enumerate(result.confidence):
                logprobs = TokenLogprobs.of(result, row, confidence, count)
                self.reply.scores.append(replace(logprobs, rank=int(result.rank[row]) + 1))
            at += len(result.confidence)
        if not task.max_tokens:
            yield from self._fill_cache(len(predictor.stored))
            self.reply.finish = "length"
            return
        decoder = self._new_decoder(replace(self._setup, prefilled=len(predictor.stored)))
        decoder.reply.scores, self.reply = self.reply.scores, decoder.reply
        yield from decoder.steps()

    def _fill_cache(self, stored: int) -> Steps:
        task = self._task
        if task.cache_owner is not None:
            yield from prefill(task.cacheable, stored, task.prefill_rows, task.method.prefix_unit)

    def draft(self) -> Draft:
        return Draft([], [], [])


class DecisionDecoder:
    """Reads the probability of each option's label, from each line's slot on."""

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
            rows, slots = every_row(len(segment.outputs)), list[_Slot]()
            for start in range(0, len(rows), HOST_CHUNK):
                for logits in output.logits(rows[start : start + HOST_CHUNK]):
                    slots.append(_Slot.of(logits, lines.pop(0)))
            for slot in slots:
                answered += slot.line.lead
                scores = yield from self._scores(
                    slot, np.append(prompt, np.array(answered, np.int32))
                )
                self.reply.scores.append(scores)
                answered += slot.line.spellings[int(np.argmax(scores.probabilities))][0]

    def _scores(self, slot: "_Slot", before: Ints) -> Generator[Segment, Output, OptionScores]:
        """`before` is the whole sequence up to the slot."""
        logprobs: dict[Spelling, float] = {}
        for option in slot.line.spellings:
            best = -np.inf
            for way in sorted(option, key=lambda way: -slot.logprobs[way[0]]):
                logprob = slot.logprobs[way[0]]
                if len(way) > 1 and logprob < best - _NEGLIGIBLE:
                    continue
                tokens, at = np.append(before, np.array(way, np.int32)), len(before) + 1
                while at < len(tokens):
                    chances = (yield from _score(self._predictor, tokens, at)).confidence
                    logprob += float(np.log(np.maximum(chances, _LEAST_CHANCE)).sum())
                    at += len(chances)
                logprobs[tuple(way)], best = logprob, max(best, logprob)
        return _option_scores(slot, _exclusive(logprobs))


@dataclass(frozen=True)
class _Slot:
    """What a step predicted in a line's slot."""

    line: Line
    logprobs: dict[int, float]  # of the tokens with which its options can start
    best: int

    @classmethod
    def of(cls, logits: Floats, line: Line) -> "_Slot":
        whole = finite(sample(logits[None], SampleSpec()))
        total = float(logits.max()) - float(np.log(whole.probability[0]))
        firsts = {way[0] for option in line.spellings for way in option}
        return cls(line, {token: float(logits[token]) - total for token in firsts}, whole.best[0])


def _score(
    predictor: Predictor, tokens: Ints, first: int, alternatives: int = 0
) -> Generator[Segment, Output, SampleResult]:
    """Scores the token at `first`, and as many after it as the same step can."""
    *chunks, step = predictor.score(tokens, first)
    for segment in chunks:  # noqa: UP028 (a list cannot be sent the outputs)
        yield segment
    given = tokens[first : first + len(step.outputs)]
    spec = SampleSpec(confidence=True, candidates=alternatives, given=given)
    return finite((yield replace(step, sampling=spec)).samples)


def _exclusive(logprobs: dict[Spelling, float]) -> dict[Spelling, float]:
    """Takes from "red" the probability that it goes on as "red wine"."""
    own: dict[Spelling, float] = {}
    for way in sorted(logprobs, key=len, reverse=True):
        longer = [logprob for other, logprob in own.items() if other[: len(way)] == way]
        left = 1 - np.exp(np.array(longer) - logprobs[way]).sum()
        own[way] = logprobs[way] + float(np.log(max(left, _LEAST_CHANCE)))
    return own


def _option_scores(slot: _Slot, logprobs: dict[Spelling, float]) -> OptionScores:
    options = np.array(
        [
            np.logaddexp.reduce([logprobs.get(tuple(way), -np.inf) for way in option])
            for option in slot.line.spellings
        ]
    )
    total = np.logaddexp.reduce(options)
    return OptionScores(
        probabilities=np.exp(options - total).tolist(),
        label_mass=min(float(np.exp(total)), 1.0),
        best_is_label=slot.best in slot.logprobs,
    )
