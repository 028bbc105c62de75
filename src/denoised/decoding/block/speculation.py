"""Self-speculation: a bidirectional pass drafts tokens, and a causal pass verifies them.

It is the linear form from NVIDIA's Nemotron-Labs-Diffusion. The reply is the causal model's own.
"""

from collections.abc import Generator

import numpy as np

from denoised.decoding.block.params import BlockParams
from denoised.decoding.block.sequence import Steps, TokenSequence
from denoised.decoding.method import Setup, every_row
from denoised.decoding.reply import Draft
from denoised.decoding.sampling import adjustment, finite
from denoised.decoding.task import Task
from denoised.steps import Attention, Floats, Ints, Output, SampleSpec, Segment

# A pass has one row more than its draft. There are few lengths, as each needs its own graph.
_LENGTHS = 0, 1, 3, 7, 15, 31
_MEMORY = 0.8  # the share of earlier rounds that the rates of acceptance keep
_HOPED_RATE, _HOPE = 0.75, 0.1  # without drafts, the rates drift back, so that drafts are retried


class DraftLength:
    """Chooses the length that promises the most tokens for their cost."""

    def __init__(self, row_cost: float) -> None:
        self._row_cost = row_cost
        # Of a draft's first token, and of each later one if all before it were accepted.
        self._accepted, self._tried = np.full(2, 2 * _HOPED_RATE), np.full(2, 2.0)

    def choose(self, most: int, batch_size: int) -> int:
        first, later = self._accepted / self._tried
        return self._best(first * later ** np.arange(most), batch_size, None)

    def worth_verifying(self, confidence: Floats, batch_size: int) -> int:
        """The draft is paid for by now, and says itself how far it can be trusted."""
        return self._best(confidence.cumprod(), batch_size, self._cost(len(confidence), batch_size))

    def record(self, drafted: int, accepted: int) -> None:
        tried = min(drafted, accepted + 1)
        if not drafted:
            self._accepted += _HOPE * (_HOPED_RATE * self._tried - self._accepted).clip(0)
        for index, (good, all_) in enumerate(
            [(min(accepted, 1), min(tried, 1)), (accepted - 1, tried - 1)]
        ):
            if all_ > 0:
                self._accepted[index] = _MEMORY * self._accepted[index] + good
                self._tried[index] = _MEMORY * self._tried[index] + all_

    def _best(self, chances: Floats, batch_size: int, paid: float | None) -> int:
        def speed(length: int) -> float:
            cost = self._cost(length, batch_size)
            drafting = cost * (length > 0) if paid is None else paid
            return float(1 + chances[:length].sum()) / (drafting + cost)

        return max({min(each, len(chances)) for each in _LENGTHS}, key=speed)

    def _cost(self, length: int, batch_size: int) -> float:
        return 1 / batch_size + self._row_cost * (length + 1)  # a batch shares the rest of a step


class SpeculativeDecoder(TokenSequence):
    def __init__(self, task: Task, params: BlockParams, setup: Setup) -> None:
        super().__init__(task, params, setup)
        self._batch_size, self._lengths = setup.batch_size, DraftLength(params.row_cost)
        self._shown = Draft([], [], [])

    def steps(self) -> Steps:
        self._write_forced()
        while not self.reply.finish:
            yield from self._prefill(self._length - 1, self._params.block_length)
            draft = yield from self._draft()
            accepted = yield from self._verify(draft)
            self._lengths.record(len(draft), accepted)
            self._shown = Draft([], [], [])
            self.reply.blocks += 1
            self._write_forced()

    def draft(self) -> Draft:
        return self._shown

    def _draft(self) -> Generator[Segment, Output, Ints]:
        task, given, start = self._task, self._params.draft_length, self._length - 1
        most = min(self.reply.room - 1, self._params.block_length - 1 if given is None else given)
        length = self._lengths.choose(most, self._batch_size()) if given is None else most
        if not length or self._stored < start:  # forced tokens need their causal pass first
            return np.empty(0, np.int32)
        masks = np.full(length - task.traits.shifted, task.traits.mask_token, np.int32)
        tokens = np.concatenate([self._tokens_from(start), masks])
        written = np.array(self.reply.tokens if task.penalties.follow_the_reply else [], np.int32)
        spec = SampleSpec(adjustment=adjustment(task, written, banned=()))
        place, rows = (start, start + len(tokens), Attention.BLOCK), every_row(len(tokens))
        result = finite(
            (yield Segment(tokens, *place, rows[-length:], spec, drafting=True)).samples
        )
        self._shown = Draft(result.best.tolist(), result.probability.tolist(), [False] * length)
        if given is None:
            length = self._lengths.worth_verifying(result.probability, self._batch_size())
            if not length:
                self._lengths.record(1, 0)
        return result.best[:length]
