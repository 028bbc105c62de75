"""What both decoders of block diffusion share: the tokens so far, their K/V, and sampling."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np

from denoised.decoding.block.parameters import BlockParams
from denoised.decoding.constrained import Matcher, allowed_only, forced_start
from denoised.decoding.method import Setup, Steps, prefill
from denoised.decoding.reply import Draft, Reply, TokenLogprobs
from denoised.decoding.sampling import (
    COLDEST,
    adjustment,
    filtered,
    finite,
    most_candidates,
    uniforms,
)
from denoised.decoding.task import Task
from denoised.errors import GenerationFailed
from denoised.steps.arrays import Floats, Ints, every_row
from denoised.steps.sampling import SampleResult, SampleSpec, sample
from denoised.steps.segment import Attention, Output, Segment

_DRAWN_AT_ONCE = 256


class TokenSequence:
    def __init__(self, task: Task, params: BlockParams, setup: Setup) -> None:
        self.reply = Reply(task)
        self._task, self._params, self._matcher = task, params, setup.matcher
        self._rng, self._slot_rng = np.random.default_rng(task.seed).spawn(2)
        self._slot_draws = np.empty(0, np.float32)
        # The positions whose K/V is exact. The last token's row is needed again, for its logits.
        self._stored = min(setup.prefilled, len(task.prompt) - params.causal)
        self._junction_stored = len(task.prompt) - 1

    def junction(self, middle: Ints, hidden: int) -> Segment:
        """A causal pass, which gives the suffix's true likelihood. Each middle extends the last."""
        prompt, suffix = self._task.prompt, self._task.suffix[:hidden]
        start, self._junction_stored = self._junction_stored, len(prompt) + len(middle) - 1
        tokens = np.concatenate([prompt[-1:], middle, suffix[:-1]])[start - len(prompt) + 1 :]
        rows = every_row(len(tokens))
        return Segment(
            tokens=tokens,
            start=start,
            kv_length=start + len(tokens),
            attention=Attention.BLOCK,
            outputs=rows[-len(suffix) :],
            last_visible=rows,
        )

    @property
    def _length(self) -> int:
        return len(self._task.prompt) + len(self.reply.tokens)

    def _tokens_from(self, start: int) -> Ints:
        prompt = self._task.prompt
        written = np.array(self.reply.tokens[max(start - len(prompt), 0) :], np.int32)
        return np.concatenate([prompt[start:], written])

    def _prefill(self, end: int, spare: int = 0) -> Steps:
        """Stores the K/V up to `end`, unless only `spare` tokens lack it, and none of the prompt's.

        The caller's next step then has those rows too, which saves a pass.
        """
        params, prompt = self._params, len(self._task.prompt)
        unit = 1 if params.causal else params.block_length
        if self._stored < (prompt - params.causal) // unit * unit or end - self._stored > spare:
            tokens = self._tokens_from(0)[:end]
            yield from prefill(tokens, self._stored, self._task.prefill_rows, unit)
            self._stored = max(self._stored, end)

    def _write_forced(self) -> int:
        """Writes the tokens that the grammar leaves no choice about, and returns how many."""
        if not self._matcher or self.reply.finish:
            return 0
        path = forced_start(self._matcher, self.reply.room)
        self.reply.extend(np.array(path.tokens), path.supplied, complete=self._matcher.complete)
        return len(path.tokens)

    def _verify(self, draft: Ints, masks: int = 0) -> Generator[Segment, Output, tuple[int, Draft]]:
        """A causal pass. It writes the model's own tokens until one differs from the draft.

        Each slot has its own random number, so the reply does not depend on the drafts. `masks`
        more rows draft what follows, which holds only if the whole draft is accepted. Returns how
        many tokens were accepted, and that next draft.
        """
        yield from self._prefill(self._length - 1, self._params.block_length)
        blanks = np.full(masks, self._task.traits.mask_token, np.int32)
        tokens = np.concatenate([self._tokens_from(self._stored), draft, blanks])
        rows, draws = every_row(len(tokens)), self._draws_for_slots(len(draft) + 1 + masks)
        spec, last_visible = (
            self._spec(draws, banned=()),
            np.where(rows < len(rows) - masks, rows, rows[-1]),
        )
        if masks and spec.uniforms is not None:  # a draft is of the likeliest tokens, not the drawn
            spec = replace(spec, candidates=max(spec.candidates, 1))
        output = yield Segment(
            tokens=tokens,
            start=self._stored,
            kv_length=self._stored + len(tokens),
            attention=Attention.BLOCK,
            outputs=rows[-len(draws) :],
            sampling=spec,
            last_visible=last_visible,
            draft_rows=masks,
        )
        result = self._picked(output.samples, draws)
        for row in range(len(draft) + 1):
            own, at = result, row
            if self._task.penalties.follow_the_reply:
                # The device knew only the tokens before the draft. The first row is sampled here
                # too, so that a token's numbers round alike wherever it stands in a draft.
                logits, draw = output.logits(rows[row : row + 1]), draws[row : row + 1]
                own, at = self._picked(sample(logits, self._spec(draw, banned=())), draw), 0
            token, logprobs = int(own.drawn[at]), self._logprobs(own, at)
            if (matcher := self._matcher) and not matcher.accept(token):
                token, logprobs = self._allowed(output, row, matcher)
                if not matcher.accept(token):
                    raise GenerationFailed("the model has no token that the grammar allows")
            self._stored, complete = self._length, bool(matcher and matcher.complete)
            self.reply.extend(
                np.array([token]), {0: logprobs} if logprobs else None, complete=complete
            )
            if self.reply.finish or row == len(draft) or token != draft[row]:
                break
            if self._write_forced():  # as it would without a draft
                break
        chances = result.candidate_probability[:, 0] if spec.candidates else result.probability
        ahead = slice(row + 1, None if row == len(draft) else 0)
        following = result.best[ahead].tolist()
        return row, Draft(following, chances[ahead].tolist(), [False] * len(following))

    def _draws_for_slots(self, count: int) -> Floats:
        first = len(self.reply.tokens)
        while len(self._slot_draws) < first + count:
            self._slot_draws = np.append(self._slot_draws, uniforms(self._slot_rng, _DRAWN_AT_ONCE))
        return self._slot_draws[first : first + count]

    @property
    def _candidates(self) -> int:
        """How many tokens the filters choose among. They never change the best one."""
        return most_candidates(self._params) if self._params.temperature >= COLDEST else 0

    def _spec(
        self, draws: Floats, banned: Sequence[int] | None = None, ahead: Ints | None = None
    ) -> SampleSpec:
        """`ahead` is how far past the reply's end each row's slot lies. Unset is the next slots."""
        slots = len(self.reply.tokens) + (every_row(len(draws)) if ahead is None else ahead)
        task, is_greedy = self._task, self._params.temperature < COLDEST
        written = self.reply.tokens if task.penalties.follow_the_reply else []
        return SampleSpec(
            temperature=1.0 if is_greedy else self._params.temperature,
            uniforms=None if is_greedy or self._candidates else draws,
            adjustment=adjustment(task, np.array(written, np.int32), slots, banned),
            confidence=True,
            candidates=max(self._candidates, task.top_logprobs or 0),
        )

    def _picked(self, samples: SampleResult, draws: Floats) -> SampleResult:
        result = finite(samples)
        return filtered(result, self._params, draws) if self._candidates else result

    def _logprobs(self, result: SampleResult, row: int) -> TokenLogprobs | None:
        if (count := self._task.top_logprobs) is None:
            return None
        return TokenLogprobs.of(result, row, result.confidence[row], count)

    def _allowed(self, output: Output, row: int, matcher: Matcher) -> tuple[int, TokenLogprobs]:
        """Draws again, among the tokens that the grammar allows."""
        draw = uniforms(self._rng, 1)
        spec = self._spec(draw)
        result = self._picked(sample(allowed_only(output, row, matcher), spec), draw)
        count = self._task.top_logprobs or 0
        return int(result.drawn[0]), TokenLogprobs.of(result, 0, result.confidence[0], count)
