"""Canvas diffusion: a block of random tokens is denoised as a whole, then joins the prefix."""

from collections.abc import Generator
from functools import partial

import numpy as np

from denoised.decoding.canvas.params import CanvasParams
from denoised.decoding.guiding import Flags, Guide, Path, allowed_only, follow, forced_start
from denoised.decoding.method import prefill
from denoised.decoding.penalties import adjustment
from denoised.decoding.reply import MOST_RETRIES, Draft, Odds, Reply
from denoised.decoding.sampling import finite, uniforms
from denoised.decoding.task import Task
from denoised.steps import Attention, Floats, Ints, Output, Question, Rows, Summary


class CanvasDecoder:
    def __init__(
        self,
        task: Task,
        params: CanvasParams,
        rng: np.random.Generator,
        prefilled: int = 0,
        guide: Guide | None = None,
    ) -> None:
        self.reply = Reply(task)
        self.batch_size = 1
        self._task = task
        self._params = params
        self._rng = rng
        self._prefilled = prefilled
        self._guide = guide
        self._latest: Summary | None = None
        self._hole = task.max_tokens
        self._suffix = task.suffix[: max(params.canvas_length - self._hole, 0)]
        self._suffix_slots = slice(self._hole, self._hole + len(self._suffix))

    def steps(self) -> Generator[Rows, Output, None]:
        while not self.reply.finish:
            start = Path()
            if self._guide:
                start = forced_start(trial := self._guide.copy(), self.reply.room)
                if trial.complete or len(start.tokens) >= min(
                    self.reply.room, self._params.canvas_length
                ):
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
        sureness = self._latest.candidate_probability[: len(tokens), 0].tolist()
        return Draft(tokens, sureness, [False] * len(tokens))

    def junction(self, middle: Ints, hidden: int) -> Rows:
        canvas, cut, hidden = self._noise(), len(middle), min(hidden, len(self._suffix))
        canvas[:cut], canvas[cut + hidden : cut + len(self._suffix)] = middle, self._suffix[hidden:]
        return self._rows(canvas, np.arange(cut, cut + hidden, dtype=np.int32))

    def _prefill(self) -> Generator[Rows, Output, None]:
        known = np.concatenate([self._task.prompt, np.array(self.reply.tokens, np.int32)])
        for rows in prefill(known, self._prefilled, self._task.traits.step_rows):
            self._prefilled = rows.visible
            yield rows

    def _rows(self, canvas: Ints, outputs: Ints, conditioned: bool = False) -> Rows:
        start = self._prefilled
        return Rows(canvas, start, start + len(canvas), Attention.CANVAS, outputs, conditioned)

    def _denoise(self, pinned: list[int]) -> Generator[Rows, Output, None]:
        params, count = self._params, self._task.top_logprobs
        length, steps = params.canvas_length, params.canvas_steps
        every = np.arange(length, dtype=np.int32)
        canvas = best = self._noise()
        unchanged, change = 0, adjustment(self._task, np.array(self.reply.tokens, np.int32))
        for left in range(steps, 0, -1):
            canvas[: len(pinned)], canvas[self._suffix_slots] = pinned[:length], self._suffix
            first = left == steps
            output = yield self._rows(canvas, every, not first)
            span = params.canvas_t_max - params.canvas_t_min
            question = Question(
                temperature=params.canvas_t_min + span * left / steps,
                uniforms=uniforms(self._rng, length),
                adjustment=change,
                entropy=True,
                candidates=max(count or 0, count is not None, self._task.drafts),
                keep_soft_embeddings=left > 1,
            )
            summary = self._latest = finite(output.summary(question))
            summary.best[self._suffix_slots], summary.entropy[self._suffix_slots] = self._suffix, 0
            accepted = _within_bound(summary.entropy, params.canvas_entropy_bound)
            canvas = np.where(accepted, summary.drawn, self._noise())
            unchanged = unchanged + 1 if not first and np.array_equal(summary.best, best) else 0
            best = summary.best
            stable = unchanged >= params.canvas_stability
            ended = left == 1 or (stable and summary.entropy.mean() < params.canvas_confidence)
            if self._guide:
                settled = accepted | ended
                path, trial = self._follow(self._guide, best, settled, output, question)
                # Its later rows continue the text that the model expected. Only from the prefix
                # does it learn that another stands there for good.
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
        self, guide: Guide, best: Ints, settled: Flags, output: Output, question: Question
    ) -> tuple[Path, Guide]:
        """On a copy of the guide: while the canvas lasts, the model may think again."""
        # A refused first token is not worth waiting for, as no work is lost by starting again.
        settled[0] |= not guide.copy().accept(int(best[0]))
        choose = partial(self._best_allowed, output, question)
        return follow(trial := guide.copy(), best, settled, self.reply.room, choose), trial

    def _best_allowed(
        self, output: Output, question: Question, row: int, guide: Guide
    ) -> tuple[int, Odds]:
        greedy = Question(adjustment=question.adjustment, candidates=question.candidates)
        summary = allowed_only(output, row, guide).summary(greedy)
        return int(summary.best[0]), Odds.of(summary, 0, summary.confidence[0], question.candidates)

    def _commit(self, path: Path, guide: Guide | None) -> None:
        odds, count = dict(path.supplied), self._task.top_logprobs
        if self._latest and count is not None:
            for row, confidence in enumerate(
                self._latest.candidate_confidence[: len(path.tokens), 0]
            ):
                odds.setdefault(row, Odds.of(self._latest, row, confidence, count))
        self._guide = guide
        self.reply.extend(np.array(path.tokens), odds, complete=bool(guide and guide.complete))

    def _noise(self) -> Ints:
        size = self._task.traits.vocabulary_size
        return self._rng.integers(0, size, self._params.canvas_length, np.int32)


def _within_bound(entropy: Floats, bound: float) -> np.ndarray:
    """A slot is accepted if the entropies of all surer slots sum to at most the bound."""
    order = np.argsort(entropy, kind="stable")
    accepted = np.empty(len(entropy), np.bool_)
    accepted[order] = entropy[order].cumsum() - entropy[order] <= bound
    return accepted
