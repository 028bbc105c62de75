"""Self-speculation: a bidirectional pass drafts tokens, and a causal pass verifies them.

It is the linear form from NVIDIA's Nemotron-Labs-Diffusion. The reply is the causal model's own.
"""

from collections.abc import Generator

import numpy as np

from denoised.decoding.block.parameters import BlockParams
from denoised.decoding.block.sequence import TokenSequence
from denoised.decoding.method import Setup, Steps
from denoised.decoding.reply import Draft
from denoised.decoding.sampling import adjustment, finite
from denoised.decoding.task import Task
from denoised.steps.arrays import Floats, Ints, every_row
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Output, Segment
from denoised.steps.stats import StepCost

# A pass has one row more than its draft. There are few lengths, as each needs its own graph.
_LENGTHS = 0, 1, 3, 7, 15, 31
_MEMORY = 0.8  # the share of earlier rounds that the rates of acceptance keep
_HOPED_RATE, _HOPE = 0.75, 0.1  # without drafts, the rates drift back, so that drafts are retried


class DraftLength:
    """Chooses the length that promises the most tokens for their cost."""

    def __init__(self) -> None:
        # Of a draft's first token, and of each later one if all before it were accepted.
        self._accepted, self._tried = np.full(2, 2 * _HOPED_RATE), np.full(2, 2.0)

    def choose(self, most: int, cost: StepCost) -> int:
        return self._best(self._chances(most), cost, None)

    def worth_adding(self, most: int, chance: float, cost: StepCost) -> int:
        """The masks to add to a causal pass, whose own draft must hold for theirs to count."""
        chances = chance * self._chances(most)

        def gain(length: int) -> float:
            verified = np.minimum(2 * chances[:length], 1).sum()  # unsure tokens are not
            added = cost.row * (length + verified) + (cost.adapter if length else 0)
            return float(cost.of(1) * chances[:length].sum() - added)

        return max(sorted({min(each, most) for each in _LENGTHS}), key=gain)

    def worth_verifying(self, confidence: Floats, cost: StepCost, *, own_pass: bool) -> int:
        """The draft is paid for by now, and says itself how far it can be trusted."""
        paid = cost.of(len(confidence) + 1) + cost.adapter if own_pass else 0
        return self._best(confidence.cumprod(), cost, paid)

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

    def _chances(self, length: int) -> Floats:
        first, later = self._accepted / self._tried
        chances: Floats = first * later ** np.arange(length)
        return chances

    def _best(self, chances: Floats, cost: StepCost, paid: float | None) -> int:
        """`paid` is what the drafting cost, or None if it is still to come."""

        def speed(length: int) -> float:
            verifying = cost.of(length + 1)
            drafting = paid
            if drafting is None:
                drafting = verifying + cost.adapter if length else 0
            return float(1 + chances[:length].sum()) / (drafting + verifying)

        return max({min(each, len(chances)) for each in _LENGTHS}, key=speed)


class SpeculativeDecoder(TokenSequence):
    def __init__(self, task: Task, params: BlockParams, setup: Setup) -> None:
        super().__init__(task, params, setup)
        self._step_cost = setup.step_cost
        self._lengths = DraftLength()
        self._longest = min(params.block_length - 1, params.draft_length or params.block_length)
        self._longest *= params.draft_length != 0
        self._shown = Draft([], [], [])

    def steps(self) -> Steps:
        self._write_forced()
        while not self.reply.finish:
            yield from self._prefill(self._length - 1, self._params.block_length)
            draft = yield from self._draft()
            accepted, _ = yield from self._verify(draft)
            self._lengths.record(len(draft), accepted)
            self._shown = Draft([], [], [])
            self.reply.blocks += 1
            self._write_forced()

    def draft(self) -> Draft:
        return self._shown

    def _draft(self) -> Generator[Segment, Output, Ints]:
        task, given, start = self._task, self._params.draft_length, self._length - 1
        most = min(self.reply.room - 1, self._longest)
        cost = self._step_cost(self._length)
        length = self._lengths.choose(most, cost) if given is None else most
        if not length or self._stored < start:  # forced tokens need their causal pass first
            return np.empty(0, np.int32)
        masks = np.full(length, task.traits.mask_token, np.int32)
        tokens = np.concatenate([self._tokens_from(start), masks])
        written = np.array(self.reply.tokens if task.penalties.follow_the_reply else [], np.int32)
        slots = len(self.reply.tokens) + every_row(length)
        spec = SampleSpec(adjustment=adjustment(task, written, slots, banned=()))
        result = finite(
            (
                yield Segment(
                    tokens=tokens,
                    start=start,
                    kv_length=start + len(tokens),
                    attention=Attention.BLOCK,
                    outputs=every_row(len(tokens))[1:],
                    sampling=spec,
                    draft_rows=len(tokens),
                )
            ).samples
        )
        self._shown = Draft(result.best.tolist(), result.probability.tolist(), [False] * length)
        if given is None:
            length = self._lengths.worth_verifying(result.probability, cost, own_pass=True)
            if not length:
                self._lengths.record(1, 0)
        return result.best[:length]


class ShiftedDecoder(SpeculativeDecoder):
    """For a causal model whose adapter turns only the rows of masks into a draft.

    The other rows stay the causal model's. So a drafting pass also writes a token, and the pass
    that verifies one draft can make the next.
    """

    def steps(self) -> Steps:
        self._write_forced()
        while not self.reply.finish:
            offered, written = self._shown, len(self.reply.tokens)
            length, masks = self._plan(np.array(offered.confidence, np.float32))
            _, following = yield from self._verify(
                np.array(offered.tokens[:length], np.int32), masks
            )
            if offered.tokens or not masks:
                pairs = list(zip(offered.tokens, self.reply.tokens[written:], strict=False))
                self._lengths.record(len(pairs), sum(a == b for a, b in pairs))
            self.reply.blocks += not length
            self._write_forced()
            self._shown = following if self._stored == self._length - 1 else Draft([], [], [])

    def _plan(self, confidence: Floats) -> tuple[int, int]:
        """How many of the drafted tokens the next pass verifies, and how many more it drafts."""
        room = self.reply.room
        if self._params.draft_length is not None:  # drafting and verifying then take turns
            length = min(len(confidence), room - 1)
            return length, 0 if length else max(min(self._longest, room - 2), 0)
        cost = self._step_cost(self._length)
        length = self._lengths.worth_verifying(confidence[: room - 1], cost, own_pass=False)
        most = max(min(self._longest - length, room - length - 2), 0)
        return length, self._lengths.worth_adding(most, confidence[:length].prod(), cost)
