"""Canvas diffusion: a block of random tokens is denoised as a whole, then joins the prefix."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from denoised.decoding.constrained import Matcher, Path, allowed_only, follow, forced_start
from denoised.decoding.method import Setup, prefill
from denoised.decoding.reply import MOST_RETRIES, Draft, Reply, TokenLogprobs
from denoised.decoding.sampling import adjustment, finite, uniforms
from denoised.decoding.task import Task
from denoised.steps.arrays import Flags, Floats, Ints, every_row
from denoised.steps.sampling import SampleResult, SampleSpec, SoftEmbeddings, sample
from denoised.steps.segment import Attention, Output, Segment

_SHORTEST_CANVAS = 64


@dataclass(frozen=True, kw_only=True)
class CanvasParams:
    canvas_length: int = 256
    canvas_steps: int = 48
    canvas_t_max: float = 0.8
    canvas_t_min: float = 0.4
    canvas_entropy_bound: float = 0.1
    canvas_stability: int = 1
    canvas_confidence: float = 0.005
    soft_embeddings: SoftEmbeddings = "likeliest"
    short_canvas: bool = True  # a canvas is no longer than the output limit needs


class CanvasDecoder:
    def __init__(
        self, task: Task, params: CanvasParams, rng: np.random.Generator, setup: Setup
    ) -> None:
        self.reply = Reply(task)
        self._task, self._params, self._rng = task, params, rng
        self._prefilled, self._matcher = setup.prefilled, setup.matcher
        self._latest: SampleResult | None = None
        self._hole = task.max_tokens
        self._suffix = task.suffix[: max(params.canvas_length - self._hole, 0)]
        self._suffix_slots = slice(self._hole, self._hole + len(self._suffix))

    def steps(self) -> Generator[Segment, Output, None]:
        while not self.reply.finish:
            start = Path()
            if self._matcher:
                start = forced_start(trial := self._matcher.copy(), self.reply.room)
                room = min(self.reply.room, self._params.canvas_length)
                if trial.complete or len(start.tokens) >= room:
                    self._commit(start, trial)
                    continue
            yield from self._prefill()
            yield from self._denoise(start.tokens)
            self._latest = None
            self.reply.blocks += 1

    def draft(self) -> Draft:
        if not self._latest:
            return Draft([], [], [])
        tokens = self._latest.best[: self.reply.room].tolist()
        confidence = self._latest.candidate_probability[: len(tokens), 0].tolist()
        return Draft(tokens, confidence, [False] * len(tokens))

    def junction(self, middle: Ints, hidden: int) -> Segment:
        canvas, cut, hidden = self._noise(), len(middle), min(hidden, len(self._suffix))
        canvas[:cut], canvas[cut + hidden : cut + len(self._suffix)] = middle, self._suffix[hidden:]
        return self._segment(canvas, np.arange(cut, cut + hidden, dtype=np.int32))

    def _prefill(self) -> Generator[Segment, Output, None]:
        known = np.concatenate([self._task.prompt, np.array(self.reply.tokens, np.int32)])
        for segment in prefill(known, self._prefilled, self._task.prefill_rows):
            self._prefilled = segment.kv_length
            yield segment

    def _segment(self, canvas: Ints, outputs: Ints) -> Segment:
        start = self._prefilled
        return Segment(
            tokens=canvas,
            start=start,
            kv_length=start + len(canvas),
            attention=Attention.CANVAS,
            outputs=outputs,
        )

    def _denoise(self, pinned: list[int]) -> Generator[Segment, Output, None]:
        params, count = self._params, self._task.top_logprobs
        length, steps = self._length, params.canvas_steps
        canvas = best = self._noise()
        written = np.array(self.reply.tokens, np.int32)
        unchanged, change = 0, adjustment(self._task, written, len(written) + every_row(length))
        for left in range(steps, 0, -1):
            canvas[: len(pinned)], canvas[self._suffix_slots] = pinned[:length], self._suffix
            first = left == steps
            span = params.canvas_t_max - params.canvas_t_min
            spec = SampleSpec(
                temperature=params.canvas_t_min + span * left / steps,
                uniforms=uniforms(self._rng, length),
                adjustment=change,
                entropy=True,
                candidates=max(count or 0, count is not None, self._task.drafts),
                soft_embeddings=params.soft_embeddings if left > 1 else None,
            )
            segment = self._segment(canvas, every_row(length))
            output = yield replace(segment, sampling=spec, conditioned=not first)
            result = self._latest = finite(output.samples)
            result.best[self._suffix_slots], result.entropy[self._suffix_slots] = self._suffix, 0
            accepted = _within_bound(result.entropy, params.canvas_entropy_bound)
            canvas = np.where(accepted, result.drawn, self._noise())
            unchanged = unchanged + 1 if not first and np.array_equal(result.best, best) else 0
            best = result.best
            stable = unchanged >= params.canvas_stability
            ended = left == 1 or (stable and result.entropy.mean() < params.canvas_confidence)
            if self._matcher:
                settled = accepted | ended
                path, trial = self._follow(self._matcher, best, settled, output, spec)
                # After a token that the grammar replaced, the canvas still continues the model's
                # own text. So we commit up to there, and the next canvas sees the replacement.
                if path.overruled or trial.complete or ended or len(path.tokens) == self.reply.room:
                    return self._commit(path, trial)
                pinned = path.tokens
            elif ended:
                if self._should_retry(best):
                    self.reply.retries += 1
                    return (yield from self._denoise(pinned))
                return self._commit(Path(best.tolist()), None)

    def _should_retry(self, canvas: Ints) -> bool:
        """DiffusionGemma can settle on an empty answer. Other noise usually gives a real one."""
        blank = self._task.blank_tokens
        if blank is None or self.reply.tokens or self.reply.retries == MOST_RETRIES:
            return False
        ends = self._task.traits.end_tokens
        return next((t for t in canvas.tolist() if t in ends or t not in blank), None) in ends

    def _follow(
        self, matcher: Matcher, best: Ints, settled: Flags, output: Output, spec: SampleSpec
    ) -> tuple[Path, Matcher]:
        """Checks the canvas on a copy of the matcher, as a later step may still change it."""
        # A refused first token is not worth waiting for, as no work is lost by starting again.
        settled[0] |= not matcher.copy().accept(int(best[0]))
        choose = partial(self._best_allowed, output, spec)
        return follow(trial := matcher.copy(), best, settled, self.reply.room, choose), trial

    def _best_allowed(
        self, output: Output, spec: SampleSpec, row: int, matcher: Matcher
    ) -> tuple[int, TokenLogprobs]:
        greedy = SampleSpec(adjustment=spec.adjustment, candidates=spec.candidates)
        result = sample(allowed_only(output, row, matcher), greedy)
        logprobs = TokenLogprobs.of(result, 0, result.confidence[0], spec.candidates)
        return int(result.best[0]), logprobs

    def _commit(self, path: Path, matcher: Matcher | None) -> None:
        logprobs, count, latest = dict(path.supplied), self._task.top_logprobs, self._latest
        if latest and count is not None:
            for row, confidence in enumerate(latest.candidate_confidence[: len(path.tokens), 0]):
                logprobs.setdefault(row, TokenLogprobs.of(latest, row, confidence, count))
        self._matcher, complete = matcher, bool(matcher and matcher.complete)
        self.reply.extend(np.array(path.tokens), logprobs, complete=complete)

    @property
    def _length(self) -> int:
        if not self._params.short_canvas or len(self._task.suffix):
            return self._params.canvas_length
        return min(self._params.canvas_length, max(self.reply.room, _SHORTEST_CANVAS))

    def _noise(self) -> Ints:
        return self._rng.integers(0, self._task.traits.vocabulary_size, self._length, np.int32)


def _within_bound(entropy: Floats, bound: float) -> np.ndarray:
    """A slot is accepted if the entropies of all surer slots sum to at most the bound."""
    order = np.argsort(entropy, kind="stable")
    accepted = np.empty(len(entropy), np.bool_)
    accepted[order] = entropy[order].cumsum() - entropy[order] <= bound
    return accepted
