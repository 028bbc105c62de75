"""The causal pass that verifies a draft. Whatever the draft, the reply is the causal model's."""

from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np

from denoised.decoding.block.sampler import Sampler
from denoised.decoding.block.sequence import TokenSequence
from denoised.decoding.constrained import require_allowed
from denoised.decoding.reply import NO_PREVIEW, Preview, TokenLogprobs
from denoised.steps.arrays import Floats, Ints, every_row
from denoised.steps.sampling import SampleResult, SampleSpec, sample
from denoised.steps.segment import Attention, Output, Segment, Steps


@dataclass(frozen=True)
class Draft:
    tokens: Ints  # proposed for the reply's next positions
    masks: int = 0  # rows to add after them, for which the model's adapter guesses further tokens


NO_DRAFT = Draft(np.empty(0, np.int32))


@dataclass(frozen=True, kw_only=True)
class Verdict:
    accepted: int  # of the draft's tokens
    written: list[int]  # all that the pass added to the reply
    following: Preview  # the guesses of the masks, if they continue the reply


class Verifier:
    def __init__(self, sequence: TokenSequence, sampler: Sampler) -> None:
        self._sequence = sequence
        self._sampler = sampler
        self._task = sequence.task
        self._reply = sequence.reply

    def prefill(self) -> Steps:
        """Stores all that the next pass has no room for. The last token's row gives its logits."""
        spare = self._task.parameters.block_length
        return self._sequence.prefill(len(self._sequence) - 1, spare=spare)

    def verify(self, draft: Draft) -> Generator[Segment, Output, Verdict]:
        """Writes the model's own tokens, up to the first that differs from the draft.

        Each position has its own random number, so the reply does not depend on the drafts.
        """
        yield from self.prefill()
        reply_length = len(self._reply.tokens)
        draws = self._sampler.draws_for_positions(len(draft.tokens) + 1 + draft.masks)
        spec = self._sampler.spec(draws, banned=())
        if draft.masks and spec.uniforms is not None:  # a guess is the best token, not the drawn
            spec = replace(spec, candidates=max(spec.candidates, 1))
        output = yield self._segment(draft, spec)
        result = self._sampler.picked(output.samples, draws)
        accepted = self._write(draft, output, result, draws)
        following = NO_PREVIEW
        if draft.masks and accepted == len(draft.tokens):
            guesses = slice(accepted + 1, None)
            chances = result.candidate_probability[:, 0] if spec.candidates else result.probability
            following = Preview.unsettled(result.best[guesses].tolist(), chances[guesses].tolist())
        written = self._reply.tokens[reply_length:]
        return Verdict(accepted=accepted, written=written, following=following)

    def junction(self, middle: Ints, following: Ints, *, hidden: int, stored: int) -> Segment:
        """Gives the true likelihood of what follows an infill's middle."""
        prompt = self._task.prompt.tokens
        suffix = following[:hidden]
        skipped = min(stored + 1, len(middle)) if stored else 0
        start = len(prompt) - 1 + skipped
        tokens = np.concatenate([prompt[-1:], middle, suffix[:-1]])[skipped:]
        rows = every_row(len(tokens))
        return Segment(
            tokens=tokens,
            start=start,
            kv_length=start + len(tokens),
            attention=Attention.BLOCK,
            outputs=rows[-len(suffix) :],
            last_visible=rows,
        )

    def _segment(self, draft: Draft, spec: SampleSpec) -> Segment:
        start = self._sequence.stored
        masks = np.full(draft.masks, self._task.traits.mask_token, np.int32)
        tokens = np.concatenate([self._sequence.tokens_from(start), draft.tokens, masks])
        rows = every_row(len(tokens))
        # Tokens see only what is before them, and the masks also see each other.
        last_visible = np.where(rows < len(rows) - draft.masks, rows, rows[-1])
        return Segment(
            tokens=tokens,
            start=start,
            kv_length=start + len(tokens),
            attention=Attention.BLOCK,
            outputs=rows[len(self._sequence) - 1 - start :],
            sampling=spec,
            last_visible=last_visible,
            draft_rows=draft.masks,
        )

    def _write(self, draft: Draft, output: Output, result: SampleResult, draws: Floats) -> int:
        """Writes a token for each row while the draft holds, and returns how much of it held."""
        matcher = self._sequence.matcher
        drafted = draft.tokens.tolist()
        for row in range(len(drafted) + 1):
            token, logprobs = self._token_of(row, output, result, draws)
            if matcher and not matcher.accept(token):
                token, logprobs = self._sampler.draw_allowed(output, row, matcher)
                require_allowed(matcher, token)
            self._sequence.stored = len(self._sequence)
            self._reply.append(token, logprobs, complete=matcher is not None and matcher.complete)
            if self._reply.finish or row == len(drafted) or token != drafted[row]:
                break
            if self._sequence.write_forced():  # as would happen without a draft
                break
        return row

    def _token_of(
        self, row: int, output: Output, result: SampleResult, draws: Floats
    ) -> tuple[int, TokenLogprobs | None]:
        if self._task.penalties.follow_the_reply:
            # The device knew only the tokens before the draft. The first row is sampled here too,
            # so that a token's numbers round alike wherever it stands in a draft.
            own_draw = draws[row : row + 1]
            logits = output.logits(np.array([row], np.int32))
            samples = sample(logits, self._sampler.spec(own_draw, banned=()))
            result = self._sampler.picked(samples, own_draw)
            row = 0
        return int(result.drawn[row]), self._sampler.logprobs(result, row)
