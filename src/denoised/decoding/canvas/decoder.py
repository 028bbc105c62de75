"""Canvas diffusion: a block of random tokens is denoised as a whole, then joins the prefix."""

from dataclasses import replace
from functools import partial

import numpy as np

from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.constrained import Matcher, Path, allowed_only, follow, forced_start
from denoised.decoding.decoder import Setup
from denoised.decoding.reply import MOST_RETRIES, NO_PREVIEW, Preview, TokenLogprobs
from denoised.decoding.sampling import adjustment, finite, uniforms
from denoised.decoding.task import GenerateTask
from denoised.steps.arrays import Flags, Floats, Ints, every_row
from denoised.steps.sampling import Adjustment, SampleResult, SampleSpec, sample
from denoised.steps.segment import Attention, Output, Segment, Steps

_SHORTEST_CANVAS = 64


class CanvasDecoder:
    def __init__(
        self, task: GenerateTask[CanvasParameters], setup: Setup, rng: np.random.Generator
    ) -> None:
        self.reply = task.new_reply()
        self._task = task
        self._parameters = task.parameters
        self._rng = rng
        self._prefilled = setup.prefilled
        self._matcher = setup.matcher
        self._latest: SampleResult | None = None
        # An infill's canvas is the hole, and then as much of the suffix as fits.
        self._suffix = task.suffix[: max(task.parameters.canvas_length - task.max_tokens, 0)]

    def steps(self) -> Steps:
        while not self.reply.finish:
            forced = Path()
            if self._matcher:
                trial = self._matcher.copy()
                forced = forced_start(trial, self.reply.room)
                room = min(self.reply.room, self._parameters.canvas_length)
                if trial.complete or len(forced.tokens) >= room:
                    self._commit(forced, trial)
                    continue
            known = self._task.prompt.extended(self.reply.tokens)
            yield from self._task.prefill(known.tokens, self._prefilled)
            self._prefilled = len(known)
            yield from self._denoise(forced.tokens)
            self._latest = None
            self.reply.blocks += 1

    def preview(self) -> Preview:
        if not self._latest:
            return NO_PREVIEW
        tokens = self._latest.best[: self.reply.room].tolist()
        confidence = self._latest.candidate_probability[: len(tokens), 0].tolist()
        return Preview.unsettled(tokens, confidence)

    def junction(self, middle: Ints, following: Ints, *, hidden: int, stored: int) -> Segment:
        cut = len(middle)
        shown = following[: self._length - cut]
        hidden = min(hidden, len(shown))
        canvas = self._noise()
        canvas[:cut] = middle
        canvas[cut + hidden : cut + len(shown)] = shown[hidden:]
        self._prefilled = len(self._task.prompt)
        return self._segment(canvas, cut + every_row(hidden))

    def _segment(self, canvas: Ints, outputs: Ints) -> Segment:
        return Segment(
            tokens=canvas,
            start=self._prefilled,
            kv_length=self._prefilled + len(canvas),
            attention=Attention.CANVAS,
            outputs=outputs,
        )

    def _denoise(self, pinned: list[int]) -> Steps:
        """Denoises one canvas, whose first tokens the grammar has `pinned`, and commits it."""
        parameters = self._parameters
        rows = every_row(self._length)
        written = np.array(self.reply.tokens, np.int32)
        change = adjustment(self._task, written, len(written) + rows)
        suffix_rows = slice(self.reply.room, self.reply.room + len(self._suffix))
        canvas = self._noise()
        best = None
        unchanged_steps = 0
        for steps_left in range(parameters.canvas_steps, 0, -1):
            canvas[: len(pinned)] = pinned[: len(rows)]
            canvas[suffix_rows] = self._suffix
            spec = self._spec(steps_left, change)
            segment = self._segment(canvas, rows)
            output = yield replace(segment, sampling=spec, conditioned=best is not None)
            result = self._latest = finite(output.samples)
            result.best[suffix_rows] = self._suffix
            result.entropy[suffix_rows] = 0
            accepted = _within_bound(result.entropy, parameters.canvas_entropy_bound)
            canvas = np.where(accepted, result.drawn, self._noise())
            is_unchanged = best is not None and np.array_equal(result.best, best)
            unchanged_steps = unchanged_steps + 1 if is_unchanged else 0
            best = result.best
            is_stable = unchanged_steps >= parameters.canvas_stability
            is_sure = result.entropy.mean() < parameters.canvas_confidence
            has_ended = steps_left == 1 or (is_stable and is_sure)
            if self._matcher:
                path, trial = self._follow(self._matcher, best, accepted | has_ended, output, spec)
                # After a token that the grammar replaced, the canvas still continues the model's
                # own text. So we commit up to there, and the next canvas sees the replacement.
                is_full = len(path.tokens) == self.reply.room
                if path.overruled or trial.complete or has_ended or is_full:
                    self._commit(path, trial)
                    return
                pinned = path.tokens
            elif has_ended and self._should_retry(best):
                self.reply.retries += 1
                yield from self._denoise(pinned)
                return
            elif has_ended:
                self._commit(Path(best.tolist()), None)
                return

    def _spec(self, steps_left: int, change: Adjustment | None) -> SampleSpec:
        task = self._task
        parameters = self._parameters
        spread = parameters.canvas_t_max - parameters.canvas_t_min
        candidates = task.top_logprobs or 0
        if task.previews or task.top_logprobs is not None:
            candidates = max(candidates, 1)  # both need the best token's probability
        return SampleSpec(
            temperature=parameters.canvas_t_min + spread * steps_left / parameters.canvas_steps,
            uniforms=uniforms(self._rng, self._length),
            adjustment=change,
            confidence=task.top_logprobs is not None,
            entropy=True,
            candidates=candidates,
            soft_embeddings=parameters.soft_embeddings if steps_left > 1 else None,
        )

    def _should_retry(self, canvas: Ints) -> bool:
        """DiffusionGemma can settle on an empty answer. Other noise usually gives a real one."""
        blank_tokens = self._task.blank_tokens
        if blank_tokens is None or self.reply.tokens or self.reply.retries == MOST_RETRIES:
            return False
        for token in canvas.tolist():
            if token in self._task.traits.end_tokens:
                return True
            if token not in blank_tokens:
                break
        return False

    def _follow(
        self, matcher: Matcher, best: Ints, settled: Flags, output: Output, spec: SampleSpec
    ) -> tuple[Path, Matcher]:
        """Checks the canvas on a copy of the matcher, as a later step may still change it."""
        if not matcher.copy().accept(int(best[0])):
            settled[0] = True  # no work is lost by starting again, so there is no point in waiting
        trial = matcher.copy()
        choose = partial(_best_allowed, output, spec)
        return follow(trial, best, settled, self.reply.room, choose), trial

    def _commit(self, path: Path, matcher: Matcher | None) -> None:
        logprobs = {}
        count = self._task.top_logprobs
        if self._latest and count is not None:
            confidences = self._latest.candidate_confidence[: len(path.tokens), 0]
            for row, confidence in enumerate(confidences):
                logprobs[row] = TokenLogprobs.of(self._latest, row, confidence, count)
        self._matcher = matcher
        complete = matcher is not None and matcher.complete
        self.reply.extend(path.tokens, logprobs | path.supplied, complete=complete)

    @property
    def _length(self) -> int:
        """The length of the next canvas."""
        longest = self._parameters.canvas_length
        if not self._parameters.short_canvas or self._task.is_infill:
            return longest
        return min(longest, max(self.reply.room, _SHORTEST_CANVAS))

    def _noise(self) -> Ints:
        return self._rng.integers(0, self._task.traits.vocabulary_size, self._length, np.int32)


def _best_allowed(
    output: Output, spec: SampleSpec, row: int, matcher: Matcher
) -> tuple[int, TokenLogprobs]:
    greedy = SampleSpec(adjustment=spec.adjustment, candidates=spec.candidates)
    result = sample(allowed_only(output, row, matcher), greedy)
    return int(result.best[0]), TokenLogprobs.of(result, 0, result.confidence[0], spec.candidates)


def _within_bound(entropy: Floats, bound: float) -> Flags:
    """Accepts a position if the entropies of all surer positions sum to at most the bound."""
    order = np.argsort(entropy, kind="stable")
    accepted = np.empty(len(entropy), np.bool_)
    accepted[order] = entropy[order].cumsum() - entropy[order] <= bound
    return accepted
