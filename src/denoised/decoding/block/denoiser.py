"""Denoises one block, as the samplers of LLaDA2 and Nemotron do."""

from dataclasses import replace
from itertools import count

import numpy as np

from denoised.decoding.block.open_block import OpenBlock, share_of_step, to_fill
from denoised.decoding.block.parameters import BlockParameters
from denoised.decoding.block.sampler import Sampler
from denoised.decoding.block.sequence import TokenSequence
from denoised.decoding.constrained import Matcher, follow
from denoised.decoding.reply import Preview, TokenLogprobs
from denoised.decoding.sampling import uniforms
from denoised.steps.arrays import Floats, Ints, every_row
from denoised.steps.sampling import NEVER, SampleResult, SampleSpec, sample
from denoised.steps.segment import Attention, Output, Segment, Steps

SHOWN_SUFFIX = 16
_EDITING_STEPS = 16  # after the block's own masks are filled
_MOST_STEPS = 256  # deleting and inserting need not end by itself
_REDRAWS = 5


class Denoiser:
    def __init__(
        self, sequence: TokenSequence, sampler: Sampler, parameters: BlockParameters
    ) -> None:
        self._sequence = sequence
        self._sampler = sampler
        self._parameters = parameters
        self._task = sequence.task
        self._reply = sequence.reply
        self._prefix_unit = sequence.task.parameters.shape.prefix_unit
        self._block = OpenBlock(0, self._task.traits.mask_token)
        self._block_start = len(sequence)  # the open block's position in the sequence

    def denoise(self, start: int) -> Steps:
        """Fills the block that begins at `start`. The sequence may hold its first tokens."""
        parameters = self._parameters
        given = self._sequence.tokens_from(start)
        block = self._open(parameters.block_length - len(given))
        is_last_block = len(block) == self._reply.room
        suffix = self._task.suffix[: SHOWN_SUFFIX if is_last_block else 0]
        editing_steps = 0
        seen_states: set[bytes] = set()
        for step in count():
            if self._reply.finish or self._committed >= len(block):
                return
            before = block.tokens.copy()
            masks = block.masks
            editing_steps = 0 if (masks & block.original).any() else editing_steps + 1
            is_out_of_steps = step == _MOST_STEPS + (parameters.block_steps or 0)
            is_last = editing_steps == _EDITING_STEPS or is_out_of_steps
            predicted = every_row(len(block)) if parameters.edits else every_row(len(block))[masks]
            draws = uniforms(self._sampler.rng, len(predicted))
            tokens = np.concatenate([given, before, suffix])
            spec = self._spec(draws, predicted, may_edit=parameters.edits and not is_last)
            output = yield self._segment(start, tokens, len(given) + predicted, spec)
            least = len(block) if is_last else self._least(step)
            self._write(self._sampler.picked(output.samples, draws), predicted, least)
            if self._sequence.matcher:
                self._follow(self._sequence.matcher, output, predicted)
                continue
            if not parameters.edits:
                self._commit(block.filled_length)
                continue
            if parameters.edit_tokens:
                if not is_last:
                    self._leave_cycle(before, output, seen_states)
                block.reshape(before, *parameters.edit_tokens)
            is_settled = not masks.any() and np.array_equal(block.tokens, before)
            if is_settled:
                self._sequence.stored = start + len(tokens)  # this step saw the final tokens
            if is_settled or is_last:
                self._commit(len(block))

    def preview(self) -> Preview:
        block = self._block
        shown = slice(self._committed, self._committed + self._reply.room)
        tokens = np.where(block.masks, block.guesses, block.tokens)[shown]
        settled = ~block.masks[shown]
        if self._parameters.edits or self._sequence.matcher:
            settled[:] = False
        is_text = ~np.isin(tokens, [block.mask, *self._parameters.edit_tokens])
        return Preview(
            tokens=tokens[is_text].tolist(),
            confidence=block.confidence[shown][is_text].tolist(),
            settled=settled[is_text].tolist(),
        )

    @property
    def _committed(self) -> int:
        """How many of the open block's positions are in the reply."""
        return len(self._sequence) - self._block_start

    def _open(self, length: int) -> OpenBlock:
        if self._task.is_infill:
            length = min(length, self._reply.room)  # the suffix follows the hole directly
        self._block = OpenBlock(length, self._task.traits.mask_token)
        self._block_start = len(self._sequence)
        return self._block

    def _spec(self, draws: Floats, predicted: Ints, *, may_edit: bool) -> SampleSpec:
        edit_tokens = self._parameters.edit_tokens
        banned = [self._block.mask] if may_edit else [self._block.mask, *edit_tokens]
        spec = self._sampler.spec(draws, banned=banned, ahead=predicted - self._committed)
        return replace(spec, candidates=max(spec.candidates, len(edit_tokens)))

    def _segment(self, start: int, block: Ints, outputs: Ints, spec: SampleSpec) -> Segment:
        """Returns the block's rows, after any finished tokens whose K/V is still to be stored."""
        first = self._sequence.stored
        self._sequence.stored = start
        finished = start - first
        tokens = np.concatenate([self._sequence.tokens_from(first)[:finished], block])
        # The finished rows see what they would in a prefill, and the block's rows see all.
        last_visible = np.full(len(tokens), len(tokens) - 1, np.int32)
        unit = self._prefix_unit
        last_visible[:finished] = (every_row(finished) // unit + 1) * unit - 1
        traits = self._task.traits
        return Segment(
            tokens=tokens,
            start=first,
            kv_length=first + len(tokens),
            attention=Attention.BLOCK,
            outputs=finished + outputs - traits.shift,
            sampling=spec,
            last_visible=last_visible,
            # A shifted model is a causal one, which can denoise only with its adapter.
            draft_rows=len(block) if traits.shifted else 0,
        )

    def _least(self, step: int) -> int:
        """Returns the fewest masks that this step fills."""
        parameters = self._parameters
        steps = parameters.block_steps or parameters.block_length
        if not parameters.edit_tokens:
            return max(share_of_step(parameters.block_length, steps, step), 1)
        inserted = int((self._block.masks & ~self._block.original).sum())
        return share_of_step(len(self._block), steps, step) + inserted

    def _write(self, result: SampleResult, predicted: Ints, least: int) -> None:
        """Fills the masks that the step is sure of, and edits the tokens that it would change."""
        parameters = self._parameters
        block = self._block
        masks = block.masks[predicted]
        if parameters.edit_tokens:  # LLaDA2.2 judges without the temperature, and edits greedily
            result = replace(
                result,
                drawn=np.where(masks, result.drawn, result.best),
                confidence=np.where(masks, result.confidence, result.candidate_confidence[:, 0]),
            )
            sureness = result.confidence
        else:
            sureness = result.probability
        chosen = to_fill(masks, sureness, parameters.confidence_threshold or 1, least)
        if self._sequence.matcher:
            chosen[0] = True  # the grammar can judge only the next token
        differs = result.drawn != block.tokens[predicted]
        chosen |= ~masks & differs & (sureness > parameters.edit_threshold)
        block.guesses[predicted] = result.drawn
        block.confidence[predicted] = result.confidence
        for row in np.flatnonzero(chosen).tolist():
            block.tokens[predicted[row]] = result.drawn[row]
            block.logprobs[predicted[row]] = self._sampler.logprobs(result, row)

    def _leave_cycle(self, before: Ints, output: Output, seen_states: set[bytes]) -> None:
        """If the block has been in this state before, gives a changed position another token."""
        block = self._block
        for _ in range(_REDRAWS):
            changed = np.flatnonzero(block.tokens != before)
            if block.tokens.tobytes() not in seen_states or not len(changed):
                break
            position = int(self._sampler.rng.choice(changed))
            logits = output.logits(np.array([position], np.int32))
            logits[0, [block.tokens[position], block.mask]] = NEVER
            result = sample(logits, SampleSpec(candidates=self._task.top_logprobs or 0))
            block.tokens[position] = result.best[0]
            block.logprobs[position] = self._sampler.logprobs(result, 0)
        seen_states.add(block.tokens.tobytes())

    def _commit(self, end: int) -> None:
        start = self._committed
        tokens = self._block.tokens[start:end].tolist()
        self._reply.extend(tokens, self._block.logprobs_of(start, end))

    def _follow(self, matcher: Matcher, output: Output, predicted: Ints) -> None:
        """Commits what the grammar allows. After a token that it refused, all is masked again."""
        block = self._block
        start = self._committed
        rows = {position - start: row for row, position in enumerate(predicted.tolist())}

        def choose(index: int, matcher: Matcher) -> tuple[int, TokenLogprobs] | None:
            if index not in rows:
                return None
            return self._sampler.draw_allowed(output, rows[index], matcher)

        path = follow(matcher, block.tokens[start:], ~block.masks[start:], self._reply.room, choose)
        end = min(start + len(path.tokens), len(block))
        logprobs = block.logprobs_of(start, end) | path.supplied
        self._reply.extend(path.tokens, logprobs, complete=matcher.complete)
        if path.overruled:
            block.tokens[start:] = block.mask
        block.tokens[start:end] = path.tokens[: end - start]
