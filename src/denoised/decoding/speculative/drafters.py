"""The two ways in which a diffusion model drafts for its own causal pass, and drafts from text."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np

from denoised.decoding.block.sampler import Sampler
from denoised.decoding.block.sequence import TokenSequence
from denoised.decoding.decoder import Setup
from denoised.decoding.reply import NO_PREVIEW, Preview
from denoised.decoding.sampling import finite
from denoised.decoding.speculative.decoder import Drafter
from denoised.decoding.speculative.lengths import DraftLengths, best_length
from denoised.decoding.speculative.matches import Match, Matches
from denoised.decoding.speculative.verifier import NO_DRAFT, Draft, Verdict
from denoised.steps.arrays import every_row
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Output, Segment
from denoised.steps.stats import StepCost


def usual_drafter(sequence: TokenSequence, sampler: Sampler, setup: Setup) -> Drafter:
    own: AdapterDrafter | BidirectionalDrafter
    if sequence.task.traits.shifted:
        own = AdapterDrafter(sequence, setup)
    else:
        own = BidirectionalDrafter(sequence, sampler, setup)
    if sequence.task.parameters.draft_length is not None:
        return own
    return MatchingDrafter(sequence, setup, own)


class BidirectionalDrafter:
    """Drafts in a bidirectional pass of its own: Nemotron's linear self-speculation."""

    def __init__(self, sequence: TokenSequence, sampler: Sampler, setup: Setup) -> None:
        self._sequence = sequence
        self._sampler = sampler
        self._step_cost = setup.step_cost
        self._adapts = sequence.task.parameters.draft_length is None
        self._lengths = DraftLengths()
        self._guesses = NO_PREVIEW

    def speed(self, most: int, cost: StepCost) -> float:
        """Returns the tokens that its next round promises, for their cost."""
        most = min(most, self._sequence.task.parameters.longest_draft)
        return self._lengths.speed_of_drafting(self._lengths.worth_drafting(most, cost), cost)

    def draft(self, most: int) -> Generator[Segment, Output, Draft]:
        sequence = self._sequence
        most = min(most, sequence.task.parameters.longest_draft)
        cost = self._step_cost(len(sequence))
        length = self._lengths.worth_drafting(most, cost) if self._adapts else most
        # Tokens that a grammar forced need their causal pass first.
        if not length or sequence.stored < len(sequence) - 1:
            return NO_DRAFT
        output = yield self._segment(length)
        result = finite(output.samples)
        self._guesses = Preview.unsettled(result.best.tolist(), result.probability.tolist())
        if self._adapts:
            paid = cost.of(length + 1) + cost.adapter
            length, _ = best_length(result.probability.cumprod(), cost, paid=paid)
            if not length:
                self._lengths.record(drafted=1, accepted=0)
        return Draft(result.best[:length])

    def record(self, draft: Draft, verdict: Verdict) -> None:
        self._lengths.record(drafted=len(draft.tokens), accepted=verdict.accepted)
        self._guesses = NO_PREVIEW

    def preview(self) -> Preview:
        return self._guesses

    def _segment(self, length: int) -> Segment:
        """Returns the last token, and this many masks after it."""
        start = len(self._sequence) - 1
        masks = np.full(length, self._sequence.task.traits.mask_token, np.int32)
        tokens = np.concatenate([self._sequence.tokens_from(start), masks])
        return Segment(
            tokens=tokens,
            start=start,
            kv_length=start + len(tokens),
            attention=Attention.BLOCK,
            outputs=1 + every_row(length),
            sampling=SampleSpec(adjustment=self._sampler.adjustment(every_row(length), banned=())),
            draft_rows=len(tokens),
        )


class AdapterDrafter:
    """Drafts for a causal model whose adapter applies only to the rows of masks.

    The other rows stay the causal model's, so the pass that verifies one draft makes the next.
    """

    def __init__(self, sequence: TokenSequence, setup: Setup) -> None:
        self._sequence = sequence
        self._parameters = sequence.task.parameters
        self._step_cost = setup.step_cost
        self._lengths = DraftLengths()
        self._guesses = NO_PREVIEW

    def speed(self, most: int, cost: StepCost) -> float:
        return best_length(np.cumprod(self._guesses.confidence[:most], dtype=np.float32), cost)[1]

    def draft(self, most: int) -> Generator[Segment, Output, Draft]:
        yield from ()  # it needs no step of its own
        tokens = np.array(self._guesses.tokens[:most], np.int32)
        if self._parameters.draft_length is not None:  # drafting and verifying then take turns
            return Draft(tokens, masks=0 if len(tokens) else self._most_masks(0))
        confidence = np.array(self._guesses.confidence[:most], np.float32)
        cost = self._step_cost(len(self._sequence))
        length, _ = best_length(confidence.cumprod(), cost)
        chance = confidence[:length].prod()
        masks = self._lengths.worth_adding(self._most_masks(length), chance, cost)
        return Draft(tokens[:length], masks=masks)

    def record(self, draft: Draft, verdict: Verdict) -> None:
        if self._guesses.tokens or not draft.masks:
            # The token after the draft also shows whether its guess was right.
            pairs = list(zip(self._guesses.tokens, verdict.written, strict=False))
            right = sum(guess == token for guess, token in pairs)
            self._lengths.record(drafted=len(pairs), accepted=right)
        self._guesses = verdict.following

    def preview(self) -> Preview:
        return self._guesses

    def _most_masks(self, drafted: int) -> int:
        # This pass and the next each write a token of their own.
        room = self._sequence.reply.room - 2
        return max(min(self._parameters.longest_draft, room) - drafted, 0)


class MatchingDrafter:
    """Drafts from the text at hand, in each round where that promises more than the model's own."""

    def __init__(
        self, sequence: TokenSequence, setup: Setup, own: AdapterDrafter | BidirectionalDrafter
    ) -> None:
        self._sequence = sequence
        self._step_cost = setup.step_cost
        self._own = own
        self._matches = Matches(sequence)
        self._match: Match | None = None
        self._is_own = True

    def draft(self, most: int) -> Generator[Segment, Output, Draft]:
        # One token more than a draft can have, as the pass writes one of its own.
        self._match = match = self._matches.best(most + 1)
        if match:
            cost = self._step_cost(len(self._sequence))
            length, speed = best_length(match.chances[:most], cost)
            if length and speed > self._own.speed(most, cost):
                self._is_own = False
                return Draft(match.tokens[:length])
        self._is_own = True
        return (yield from self._own.draft(most))

    def record(self, draft: Draft, verdict: Verdict) -> None:
        self._matches.record(self._match, verdict.written)
        if self._is_own:
            self._own.record(draft, verdict)
        else:
            self._own.record(NO_DRAFT, replace(verdict, accepted=0))

    def preview(self) -> Preview:
        if self._is_own or not self._match:
            return self._own.preview()
        return Preview.unsettled(self._match.tokens.tolist(), self._match.chances.tolist())
