"""Denoises one block after another, as the samplers of LLaDA2 and Nemotron do."""

from dataclasses import replace

import numpy as np

from denoised.decoding.block.open_block import Slots, share_of_step, to_fill
from denoised.decoding.block.parameters import BlockParams
from denoised.decoding.block.sequence import TokenSequence
from denoised.decoding.constrained import Matcher, follow
from denoised.decoding.method import Setup, Steps
from denoised.decoding.reply import Draft, TokenLogprobs
from denoised.decoding.sampling import uniforms
from denoised.decoding.task import Task
from denoised.steps.arrays import Flags, Ints, every_row
from denoised.steps.sampling import NEVER, SampleResult, SampleSpec, sample
from denoised.steps.segment import Attention, Output, Segment

SHOWN_SUFFIX = 16
_EDITING_STEPS = 16  # after the block's own masks are filled
_MOST_STEPS = 256  # deleting and inserting need not end by itself
_REDRAWS = 5
_THRESHOLD_WITHOUT_EDITS = 0.95


class BlockDecoder(TokenSequence):
    def __init__(self, task: Task, params: BlockParams, setup: Setup) -> None:
        if setup.matcher and params.edits:  # a grammar needs tokens that stay where they are
            threshold = params.confidence_threshold and max(
                params.confidence_threshold, _THRESHOLD_WITHOUT_EDITS
            )
            params = replace(params, edit_threshold=1.0, confidence_threshold=threshold)
        super().__init__(task, params, setup)
        self._slots = Slots.masked(0, task.traits.mask_token)
        self._guesses, self._confidence = self._slots.tokens, np.zeros(0, np.float32)
        self._first = self._length  # the position of the first slot

    def steps(self) -> Steps:
        params = self._params
        self._write_forced()
        while not self.reply.finish:
            start = self._length - (not params.causal) * (self._length % params.block_length)
            if params.seeded and len(self._task.suffix):
                start -= 1  # a token from the causal pass would not have seen the suffix
            elif params.seeded:
                yield from self._verify(np.empty(0, np.int32))
            if not self.reply.finish:
                yield from self._prefill(start, params.block_length * (not params.seeded))
                yield from self._denoise(start)
                self.reply.blocks += 1
            self._write_forced()

    def draft(self) -> Draft:
        done, masks = self._length - self._first, self._slots.masks
        shown = slice(done, done + self.reply.room)
        tokens = np.where(masks, self._guesses, self._slots.tokens)[shown]
        is_text = ~np.isin(tokens, [self._slots.mask, *self._params.edit_tokens])
        settled = ~masks & (not self._params.edits and not self._matcher)
        columns = tokens, self._confidence[shown], settled[shown]
        return Draft(*(each[is_text].tolist() for each in columns))

    def _denoise(self, start: int) -> Steps:
        params, task, self._first = self._params, self._task, self._length
        count = start + params.block_length - self._first
        count = min(count, self.reply.room) if len(task.suffix) else count
        slots = self._slots = Slots.masked(count, task.traits.mask_token)
        self._guesses, self._confidence = slots.tokens.copy(), np.zeros(count, np.float32)
        given = self._tokens_from(start)
        suffix = task.suffix[: SHOWN_SUFFIX * (count == self.reply.room)]
        step, editing_steps, seen = 0, 0, set[bytes]()
        while not self.reply.finish and self._length < self._first + count:
            before, masks = slots.tokens.copy(), slots.masks
            editing_steps = 0 if (masks & slots.original).any() else editing_steps + 1
            is_last = editing_steps == _EDITING_STEPS or step == _MOST_STEPS + params.block_steps
            wanted = every_row(count) if params.edits else every_row(count)[masks]
            draws = uniforms(self._rng, len(wanted))
            banned = [slots.mask, *params.edit_tokens * (is_last or not params.edits)]
            spec = self._spec(draws, banned, wanted + self._first - self._length)
            spec = replace(spec, candidates=max(spec.candidates, len(params.edit_tokens)))
            tokens = np.concatenate([given, before, suffix])
            output = yield self._segment(start, tokens, len(given) + wanted, spec)
            result = self._picked(output.samples, draws)
            self._write(result, wanted, count if is_last else self._least(step))
            step += 1
            if self._matcher:
                self._follow(self._matcher, output, wanted)
            elif not params.edits:
                self._commit(int(np.append(slots.masks, True).argmax()))
            else:
                if params.edit_tokens:
                    if not is_last:
                        self._leave_cycle(before, output, seen)
                    slots.reshape(before, *params.edit_tokens)
                if is_settled := not masks.any() and np.array_equal(slots.tokens, before):
                    self._stored = start + len(tokens)  # this step saw the final tokens
                if is_settled or is_last:
                    self._commit(count)

    def _segment(self, start: int, block: Ints, outputs: Ints, spec: SampleSpec) -> Segment:
        """The open block, after any finished tokens whose K/V is still to be stored."""
        first, self._stored = self._stored, start
        finished = start - first
        tokens = np.concatenate([self._tokens_from(first)[:finished], block])
        last_visible = np.full(len(tokens), len(tokens) - 1, np.int32)
        last_visible[:finished] = every_row(finished) if self._params.causal else finished - 1
        # A model that is shifted is a causal one, and can denoise only with its adapter.
        shifted = self._task.traits.shifted
        return Segment(
            tokens=tokens,
            start=first,
            kv_length=first + len(tokens),
            attention=Attention.BLOCK,
            outputs=finished + outputs - shifted,
            sampling=spec,
            last_visible=last_visible,
            draft_rows=len(block) * shifted,
        )

    def _least(self, step: int) -> int:
        """The fewest masks that this step fills."""
        params, slots = self._params, self._slots
        steps = params.block_steps or params.block_length
        if not params.edit_tokens:
            return max(share_of_step(params.block_length, steps, step), 1)
        inserted = int((slots.masks & ~slots.original).sum())
        return share_of_step(len(slots.tokens), steps, step) + inserted

    def _write(self, result: SampleResult, wanted: Ints, least: int) -> None:
        params, slots = self._params, self._slots
        masks = slots.masks[wanted]
        confidence = edit_confidence = result.probability
        edited = result.drawn
        if params.edit_tokens:  # LLaDA2.2 ignores the temperature here, and edits greedily
            confidence, edit_confidence = result.confidence, result.candidate_confidence[:, 0]
            edited = result.best
        chosen: Flags = to_fill(masks, confidence, params.confidence_threshold or 1, least)
        if self._matcher:
            chosen[0] = True  # the grammar can judge only the next token
        chosen |= (
            ~masks & (edit_confidence > params.edit_threshold) & (edited != slots.tokens[wanted])
        )
        result = replace(
            result,
            drawn=np.where(masks, result.drawn, edited),
            confidence=np.where(
                masks | (not params.edit_tokens), result.confidence, edit_confidence
            ),
        )
        self._guesses[wanted], self._confidence[wanted] = result.drawn, result.confidence
        for row in np.flatnonzero(chosen).tolist():
            slots.tokens[wanted[row]] = result.drawn[row]
            slots.logprobs[wanted[row]] = self._logprobs(result, row)

    def _leave_cycle(self, before: Ints, output: Output, seen: set[bytes]) -> None:
        """If the block has been in this state before, a changed slot takes its next best token."""
        tokens = self._slots.tokens
        for _ in range(_REDRAWS):
            changed = np.flatnonzero(tokens != before)
            if tokens.tobytes() not in seen or not len(changed):
                break
            slot = int(self._rng.choice(changed))
            logits = output.logits(np.array([slot], np.int32))
            logits[0, [tokens[slot], self._slots.mask]] = NEVER
            result = sample(logits, SampleSpec(candidates=self._task.top_logprobs or 0))
            tokens[slot], self._slots.logprobs[slot] = result.best[0], self._logprobs(result, 0)
        seen.add(tokens.tobytes())

    def _commit(self, end: int) -> None:
        done = self._length - self._first
        logprobs = enumerate(self._slots.logprobs[done:end])
        self.reply.extend(self._slots.tokens[done:end], {i: each for i, each in logprobs if each})

    def _follow(self, matcher: Matcher, output: Output, wanted: Ints) -> None:
        """Commits what the grammar allows. After a token that it refused, all is masked again."""
        slots, done = self._slots, self._length - self._first
        rows = {slot - done: row for row, slot in enumerate(wanted.tolist())}

        def choose(at: int, matcher: Matcher) -> tuple[int, TokenLogprobs] | None:
            return self._allowed(output, rows[at], matcher) if at in rows else None

        path = follow(matcher, slots.tokens[done:], ~slots.masks[done:], self.reply.room, choose)
        own = {i: each for i, each in enumerate(slots.logprobs[done:][: len(path.tokens)]) if each}
        self.reply.extend(np.array(path.tokens), own | path.supplied, complete=matcher.complete)
        if path.overruled:
            slots.tokens[done:] = slots.mask
        slots.tokens[done : done + len(path.tokens)] = path.tokens[: len(slots.tokens) - done]
