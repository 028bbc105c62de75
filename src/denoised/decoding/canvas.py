"""Canvas diffusion: a block of random tokens is denoised as a whole, then joins the prefix."""

from collections.abc import Generator

import numpy as np

from denoised.decoding.penalties import adjustment
from denoised.decoding.picking import finite, uniforms
from denoised.decoding.reply import Odds, Reply
from denoised.decoding.task import CanvasSampler, Task
from denoised.steps import Attention, Floats, Ints, Output, Question, Rows


class CanvasDecoder:
    def __init__(
        self, task: Task, sampler: CanvasSampler, rng: np.random.Generator, encoded: int = 0
    ) -> None:
        self.reply = Reply(task)
        self._task = task
        self._sampler = sampler
        self._rng = rng
        self._encoded = encoded
        self.company = 1

    def steps(self) -> Generator[Rows, Output, None]:
        new = self._task.prompt[self._encoded :]
        while not self.reply.finish:
            yield from self._encode(new)
            new = yield from self._denoise()
            self.reply.extend(new)
            self.reply.blocks += 1

    def _encode(self, tokens: Ints) -> Generator[Rows, Output, None]:
        size = self._task.traits.step_rows
        for offset in range(0, len(tokens), size):
            chunk, start = tokens[offset : offset + size], self._encoded
            self._encoded += len(chunk)
            yield Rows(chunk, start, self._encoded, Attention.CAUSAL, np.empty(0, np.int32))

    def _denoise(self) -> Generator[Rows, Output, Ints]:
        sampler, start = self._sampler, self._encoded
        length, steps = sampler.canvas_length, sampler.canvas_steps
        every = np.arange(length, dtype=np.int32)
        canvas = best = self._noise()
        unchanged, count = 0, self._task.top_logprobs
        change = adjustment(self._task, np.array(self.reply.tokens, np.int32))
        for left in range(steps, 0, -1):
            first = left == steps
            output = yield Rows(canvas, start, start + length, Attention.CANVAS, every, not first)
            span = sampler.canvas_t_max - sampler.canvas_t_min
            question = Question(
                temperature=sampler.canvas_t_min + span * left / steps,
                uniforms=uniforms(self._rng, length),
                adjustment=change,
                entropy=True,
                candidates=0 if count is None else max(count, 1),
                keep_soft_embeddings=left > 1,
            )
            summary = finite(output.summary(question))
            accepted = _within_bound(summary.entropy, sampler.canvas_entropy_bound)
            canvas = np.where(accepted, summary.drawn, self._noise())
            unchanged = unchanged + 1 if not first and np.array_equal(summary.best, best) else 0
            best = summary.best
            stable = unchanged >= sampler.canvas_stability
            if stable and summary.entropy.mean() < sampler.canvas_confidence:
                break
        if count is not None:
            for row, confidence in enumerate(summary.candidate_confidence[:, 0]):
                self.reply.odds[len(self.reply.tokens) + row] = Odds.of(
                    summary, row, confidence, count
                )
        return best

    def _noise(self) -> Ints:
        size = self._task.traits.vocabulary_size
        return self._rng.integers(0, size, self._sampler.canvas_length, np.int32)


def _within_bound(entropy: Floats, bound: float) -> np.ndarray:
    """A slot is accepted if the entropies of all surer slots sum to at most the bound."""
    order = np.argsort(entropy, kind="stable")
    accepted = np.empty(len(entropy), np.bool_)
    accepted[order] = entropy[order].cumsum() - entropy[order] <= bound
    return accepted
