"""Speculative decoding: each round takes a draft, and verifies it in one causal pass."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Protocol

from denoised.decoding.block.sampler import Sampler
from denoised.decoding.block.sequence import TokenSequence
from denoised.decoding.decoder import Setup
from denoised.decoding.reply import NO_PREVIEW, Preview
from denoised.decoding.speculative.lengths import LONGEST_DRAFT
from denoised.decoding.speculative.parameters import SpeculativeParameters
from denoised.decoding.speculative.verifier import Draft, Verdict, Verifier
from denoised.decoding.task import GenerateTask
from denoised.steps.segment import Output, Segment, Steps


class Drafter(Protocol):
    """Proposes the next tokens of one reply. It can change the speed, but never the reply."""

    def draft(self, most: int) -> Generator[Segment, Output, Draft]:
        """Returns a draft of at most this many tokens. It may first run steps of its own."""

    def record(self, draft: Draft, verdict: Verdict) -> None:
        """Learns what became of the last draft."""

    def preview(self) -> Preview: ...


NewDrafter = Callable[[TokenSequence, Sampler, Setup], Drafter]


class SpeculativeDecoder:
    def __init__(
        self, task: GenerateTask[SpeculativeParameters], setup: Setup, new_drafter: NewDrafter
    ) -> None:
        parameters = task.parameters
        self._longest_draft = parameters.longest_draft
        if parameters.draft_length is None:  # a block does not bound a draft from the text
            rows_left = task.traits.step_rows - parameters.block_length - 1
            self._longest_draft = max(self._longest_draft, min(LONGEST_DRAFT, rows_left))
        self._sequence = TokenSequence(task, setup)
        self.reply = self._sequence.reply
        sampler = Sampler(task, self.reply)
        self._verifier = Verifier(self._sequence, sampler)
        self._drafter = new_drafter(self._sequence, sampler, setup)
        self.junction = self._verifier.junction

    def steps(self) -> Steps:
        self._sequence.write_forced()
        while not self.reply.finish:
            yield from self._verifier.prefill()
            # The pass writes one token of its own after the draft.
            draft = yield from self._drafter.draft(min(self._longest_draft, self.reply.room - 1))
            verdict = yield from self._verifier.verify(draft)
            if self._sequence.write_forced():
                verdict = replace(verdict, following=NO_PREVIEW)
            self._drafter.record(draft, verdict)
            self.reply.blocks += 1

    def preview(self) -> Preview:
        return self._drafter.preview()
